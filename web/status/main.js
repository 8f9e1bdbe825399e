import { isKey } from "../client/keys.js";
import { recall, remember } from "../storage.js";
import { control, element } from "../ui/dom.js";
import { History } from "./history.js";
import { parse, valuesOf } from "./series.js";
import { clock, showReading, showState } from "./view.js";

const POLL_MS = 2000;
const TIMEOUT_MS = 5000;

const history = new History();
const { key: stored } = recall("status", "sessionStorage");
let key = isKey(stored) ? stored : "";
let readAt = 0;
let timer = 0;
let polling = new AbortController();

async function poll() {
  clearTimeout(timer);
  polling.abort();
  const own = new AbortController();
  polling = own;
  const limit = setTimeout(() => own.abort(), TIMEOUT_MS);
  const { status, text } = await read(own.signal);
  clearTimeout(limit);
  if (polling !== own) return;
  if (status === 401) return askForKey(key && refusal(text));
  timer = setTimeout(poll, POLL_MS);
  const reading = status === 200 ? parse(text) : [];
  if (!valuesOf(reading, "duplex_ready").length) return showTrouble(status, text);
  readAt = Date.now();
  history.add(reading, readAt);
  showReading(reading, history, readAt);
  element("forget").hidden = !key;
}

/**
 * @param {AbortSignal} signal
 * @returns {Promise<{status: number, text: string}>} a status of 0 if there is no answer
 */
async function read(signal) {
  try {
    /** @type {Record<string, string>} */
    const headers = key ? { Authorization: `Bearer ${key}` } : {};
    const response = await fetch("../metrics", { headers, cache: "no-store", signal });
    return { status: response.status, text: await response.text() };
  } catch {
    return { status: 0, text: "" };
  }
}

/**
 * @param {number} status
 * @param {string} text
 */
function showTrouble(status, text) {
  if (status === 403) return showState({ tone: "bad", label: "Refused", hint: refusal(text) }, "stale");
  const cause = status ? `The answer (HTTP ${status}) holds no metrics.` : "The server does not answer.";
  const age = readAt ? ` The figures are from ${clock(readAt)}.` : "";
  showState({ tone: "bad", label: "Unreachable", hint: `${cause}${age} This page keeps trying.` }, "stale");
}

/** @param {string} problem with the last one */
function askForKey(problem) {
  useKey("");
  const hint = problem || "Enter one of its API keys. Only this tab keeps it.";
  showState({ tone: problem ? "bad" : "busy", label: "This server needs a key", hint }, "locked");
  element("forget").hidden = true;
  element("key").focus();
}

/** @param {string} given */
function useKey(given) {
  key = given;
  remember("status", { key }, "sessionStorage");
}

/** @param {string} body */
function refusal(body) {
  try {
    return String(JSON.parse(body).error.message);
  } catch {
    return "The request was refused.";
  }
}

element("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const given = control("key").value.trim();
  if (!isKey(given)) return askForKey("A key has 1 to 200 ASCII letters, digits and signs, without spaces.");
  control("key").value = "";
  useKey(given);
  void poll();
});
element("forget").addEventListener("click", () => {
  useKey("");
  void poll();
});
void poll();
