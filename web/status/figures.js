// What the page says about a reading, as text.

import { mean, quantile, split, total, valuesOf } from "./series.js";

/** @import { Series } from "./series.js" */
/** @typedef {{name: string, text: string, share?: number, alarming?: boolean}} Row a share is drawn as a bar */
/** @typedef {{tone: "good" | "busy" | "bad", label: string, hint: string}} State */

export const LAG = "duplex_unit_lag_seconds";
export const MISSES = "duplex_missed_units_total";
const STAGE = "duplex_stage_seconds";
const BATCH = "duplex_batch_size";
const FULL_POOL = 0.9;
const LATE_SHARE = 0.01;

const PARTS = new Map(
  Object.entries({
    audio: "Audio encoder",
    vision: "Vision encoder",
    llm: "LLM",
    tts: "Speech codes",
    token2wav: "Waveform",
    chat: "First clause",
    gpu: "GPU",
    server: "Server process",
    engine: "Engine process",
  }),
);

const CAUSES = new Map(
  Object.entries({
    hung_up: "The caller hung up",
    disconnected: "The connection closed",
    shutdown: "The server stopped",
    unauthorised: "No key, or a wrong one",
    forbidden: "A host or site that is not allowed",
    not_ready: "The server was not ready",
    full: "The server was full",
    key_limit: "The key's limit of calls",
    too_large: "A message was too large",
    too_fast: "Too many events",
    too_long: "The time limit",
    stalled: "The caller stopped reading",
    fault: "A fault in the server",
    engine_lost: "The engine died or hung",
  }),
);
const SERVERS_FAULTS = ["fault", "engine_lost"];

/**
 * @param {Series[]} now
 * @param {Series[]} recent
 * @returns {State}
 */
export function stateOf(now, recent) {
  const [ready, replicas] = [total(now, "duplex_ready"), valuesOf(now, "duplex_ready").length];
  const slots = total(now, "duplex_slots");
  /** @type {(tone: State["tone"], label: string, hint: string) => State} */
  const state = (tone, label, hint) => ({ tone, label, hint });
  if (!ready && slots)
    return state("busy", "Stopping", "It takes no new calls, and lets those under way finish.");
  if (!ready && total(now, "duplex_engine_restarts_total")) {
    return state("bad", "Restarting the engine", "It died or hung. The server's log has the cause.");
  }
  if (!ready) return state("busy", "Loading", "A first start downloads its models, which can take minutes.");
  if (total(recent, MISSES) > LATE_SHARE * total(recent, `${LAG}_count`)) {
    return state("bad", "Running late", "Over 1% of recent answers took more than a second.");
  }
  if (total(recent, "duplex_late_replies_total")) {
    return state("bad", "Running late", "A caller has lately waited over 3 s for a reply.");
  }
  if (total(now, "duplex_overloaded") >= ready) {
    return state("busy", "Overloaded", "The load allows no more calls. New callers wait, or are refused.");
  }
  if (ready < replicas) return state("busy", "Partly ready", `${ready} of ${replicas} replicas take calls.`);
  if (total(now, "duplex_calls") >= slots) return state("busy", "Full", "New callers wait, or are refused.");
  return state("good", "Ready", "It takes calls.");
}

/**
 * @param {Series[]} now
 * @param {Series[]} recent
 * @returns {Record<string, Row[]>} empty for what the engine does not have, or has not done yet
 */
export function tablesOf(now, recent) {
  return {
    stages: meansOf(now, recent, STAGE, duration),
    batches: meansOf(now, recent, BATCH, (size) => size.toFixed(1)),
    // Shares cannot be added, and it is the fullest pool that runs dry.
    pools: rowsOf(now, "duplex_pool_used_ratio", "pool", (values) => {
      const share = Math.max(...values);
      return { text: `${Math.round(100 * share)}%`, share, alarming: share >= FULL_POOL };
    }),
    memory: rowsOf(now, "duplex_memory_bytes", "of", (values) => ({
      text: size(values.reduce((sum, value) => sum + value)),
    })),
    endings: endingsOf(now),
  };
}

/**
 * @param {Series[]} series
 * @param {string} histogram of seconds
 * @param {number} share
 */
export function percentile(series, histogram, share) {
  const { value, beyond } = quantile(series, histogram, share);
  return Number.isNaN(value) ? "–" : `${beyond ? "> " : ""}${duration(value)}`;
}

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds >= 0.9995) return `${Number(seconds.toFixed(seconds < 10 ? 2 : 0))} s`;
  return `${Number((1000 * seconds).toFixed(seconds < 0.01 ? 1 : 0))} ms`;
}

/** @param {number} ms over which the recent figures were measured */
export function period(ms) {
  const seconds = Math.round(ms / 1000);
  if (!ms) return "measuring";
  return Math.abs(seconds - 60) <= 3 ? "last minute" : `last ${Math.max(1, seconds)} s`;
}

/** @param {number} number */
export function count(number) {
  return number.toLocaleString("en");
}

/** @param {number} bytes */
function size(bytes) {
  return bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`;
}

/**
 * @param {Series[]} now
 * @param {Series[]} recent
 * @param {string} histogram
 * @param {(mean: number) => string} describe
 * @returns {Row[]}
 */
function meansOf(now, recent, histogram, describe) {
  const lately = split(recent, histogram, "stage");
  const means = [...split(now, histogram, "stage")]
    .filter(([, group]) => total(group, `${histogram}_sum`) > 0)
    .map(([stage]) => ({ stage, value: mean(lately.get(stage) ?? [], histogram) }));
  const most = Math.max(...means.map(({ value }) => value || 0));
  return means.map(({ stage, value }) => ({
    name: nameOf(stage, PARTS),
    text: Number.isNaN(value) ? "–" : describe(value),
    share: value / most || 0,
  }));
}

/**
 * @param {Series[]} now
 * @param {string} gauge
 * @param {string} label
 * @param {(values: number[]) => Omit<Row, "name">} describe
 * @returns {Row[]}
 */
function rowsOf(now, gauge, label, describe) {
  return [...split(now, gauge, label)].map(([part, group]) => ({
    name: nameOf(part, PARTS),
    ...describe(valuesOf(group, gauge)),
  }));
}

/**
 * @param {Series[]} now
 * @returns {Row[]}
 */
function endingsOf(now) {
  const name = "duplex_calls_ended_total";
  return [...split(now, name, "cause")]
    .map(([cause, group]) => ({ cause, calls: total(group, name) }))
    .filter(({ calls }) => calls > 0)
    .sort((a, b) => b.calls - a.calls)
    .map(({ cause, calls }) => ({
      name: nameOf(cause, CAUSES),
      text: count(calls),
      share: calls / total(now, name),
      alarming: SERVERS_FAULTS.includes(cause),
    }));
}

/**
 * @param {string} label
 * @param {Map<string, string>} names
 */
function nameOf(label, names) {
  const frontEnd = label.match(/^frontend(\d+)$/);
  if (frontEnd) return `Front end ${frontEnd[1]}`;
  return names.get(label) ?? label.charAt(0).toUpperCase() + label.slice(1).replaceAll("_", " ");
}
