import { element, setText } from "../ui/dom.js";
import { drawChart } from "./chart.js";
import { count, duration, LAG, MISSES, percentile, period, stateOf, tablesOf } from "./figures.js";
import { KEPT_MS, RECENT_MS } from "./history.js";
import { mean, total, valuesOf } from "./series.js";

/** @import { Row, State } from "./figures.js" */
/** @import { Series } from "./series.js" */

const DELAY = "duplex_reply_delay_seconds";

/**
 * @param {Series[]} now
 * @param {import("./history.js").History} history
 * @param {number} at
 */
export function showReading(now, history, at) {
  const recent = history.between(at - RECENT_MS, at);
  const measuredMs = history.measured(at - RECENT_MS, at);
  for (const label of document.querySelectorAll(".period")) label.textContent = period(measuredMs);
  showState(stateOf(now, recent), "live");
  showLoad(now, recent);
  for (const [id, histogram] of Object.entries({ lag: LAG, delay: DELAY })) {
    element(id).hidden = !total(now, `${histogram}_count`);
    setText(`${id}-p50`, percentile(recent, histogram, 0.5));
    setText(`${id}-p99`, percentile(recent, histogram, 0.99));
    drawChart(id, history, at, histogram, MISSES);
  }
  element("no-times").hidden = !(element("lag").hidden && element("delay").hidden);
  const [replies, misses, units] = [`${DELAY}_count`, MISSES, `${LAG}_count`].map((name) =>
    total(recent, name),
  );
  setText("delay-count", measuredMs ? count(replies) : "–");
  setText("misses", units ? `${count(misses)} of ${count(units)}` : "–");
  element("misses").classList.toggle("alarming", misses > 0);
  for (const [id, rows] of Object.entries(tablesOf(now, recent))) {
    element(id).hidden = !rows.length;
    element(id).lastElementChild?.replaceChildren(...rows.map(row));
  }
  const { restartedAt = -Infinity } = history;
  const restarted = restartedAt > at - KEPT_MS;
  setText(
    "notice",
    restarted ? `The server restarted before ${clock(restartedAt)}, so its counts began again.` : "",
  );
}

/**
 * @param {State} state
 * @param {"live" | "stale" | "locked"} figures whether those on the page are current, old, or not to be shown
 */
export function showState({ tone, label, hint }, figures) {
  Object.assign(document.body.dataset, { tone, figures });
  setText("state", label);
  setText("hint", hint);
  document.title = `${label} · Duplex Server`;
  element("key-form").hidden = figures !== "locked";
  if (figures !== "stale") element("figures").hidden = figures === "locked";
  if (figures !== "live") setText("notice", "");
}

/** @param {number} at */
export function clock(at) {
  return new Date(at).toLocaleTimeString("en-GB");
}

/**
 * @param {Series[]} now
 * @param {Series[]} recent
 */
function showLoad(now, recent) {
  const [calls, slots] = [total(now, "duplex_calls"), total(now, "duplex_slots")];
  setText("calls", slots ? `${count(calls)} of ${count(slots)}` : "–");
  element("calls-bar").style.setProperty("--share", String(slots && calls / slots));
  setText("queue", count(total(now, "duplex_queue")));
  const waitS = mean(recent, "duplex_queue_wait_seconds");
  setText("queue-wait", Number.isNaN(waitS) ? "" : `Mean wait ${duration(waitS)}`);
  const restarts = total(now, "duplex_engine_restarts_total");
  setText("restarts", count(restarts));
  element("restarts").classList.toggle("alarming", restarts > 0);
  const started = new Date(1000 * Math.min(...valuesOf(now, "process_start_time_seconds")));
  const format = /** @type {const} */ ({
    day: "numeric",
    month: "short",
    hour: "2-digit",
    minute: "2-digit",
  });
  setText("started", started.getTime() ? `Since ${started.toLocaleString("en-GB", format)}` : "");
}

/** @param {Row} row */
function row({ name, text, share, alarming = false }) {
  const pair = document.createElement("div");
  pair.appendChild(document.createElement("dt")).textContent = name;
  pair.appendChild(document.createElement("dd")).textContent = text;
  pair.classList.toggle("alarming", alarming);
  pair.classList.toggle("barred", share !== undefined);
  pair.style.setProperty("--share", String(share ?? 0));
  return pair;
}
