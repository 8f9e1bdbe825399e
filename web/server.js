// What the page must know of its server before a call: whether it is ready, what lets the page in, and its voices.

import { CallError } from "./call-error.js";
import { isToken, requestToken } from "./client/keys.js";
import { keysToTry, rememberKey } from "./keys.js";

const TIMEOUT_MS = 10_000;

/**
 * @typedef {object} Server
 * @property {import("./client/index.js").Engine} engine empty if the server does not describe it
 * @property {boolean} needsKey
 */

/**
 * @typedef {object} Access
 * @property {string[]} tokens to offer in turn, since only a call can tell whether a given one is good
 * @property {Record<string, string> | null} headers for the HTTP API, which tokens alone do not open
 */

/**
 * Resolves if the server can take a call. A refused WebSocket tells a script nothing, so this asks over HTTP.
 *
 * @returns {Promise<Server>}
 */
export async function checkReady() {
  const response = await get("readyz");
  if (response?.status === 503) throw new CallError("not_ready");
  if (!response?.ok) throw new CallError("unreachable");
  const status = await response.json().catch(() => null);
  return { engine: status?.engine ?? {}, needsKey: status?.needs_key === true };
}

/**
 * Exchanges the first key that the server takes for a token, and remembers that key.
 *
 * @param {Server} server
 * @returns {Promise<Access>}
 */
export async function gainAccess({ needsKey }) {
  if (!needsKey) return { tokens: [], headers: {} };
  const keys = keysToTry();
  const tokens = [];
  for (const key of keys) {
    const answer = isToken(key) ? { token: key } : await requestToken(location.href, key);
    if ("token" in answer) tokens.push(answer.token);
    else if (answer.code !== "unauthorized") throw new CallError(answer.code, answer.message);
    if ("token" in answer && !isToken(key)) {
      rememberKey(key);
      return { tokens, headers: { Authorization: `Bearer ${key}` } };
    }
  }
  if (!tokens.length) throw new CallError(keys.length ? "unauthorized" : "needs_key");
  return { tokens, headers: null };
}

/**
 * @param {Access} access
 * @returns {Promise<string[]>} the names of those that can be used, or none if the page may not list them
 */
export async function listVoices({ headers }) {
  const response = headers && (await get("v1/voices", headers));
  const list = await response?.json().catch(() => null);
  /** @type {{id: string, problem?: string}[]} */
  const voices = Array.isArray(list?.data) ? list.data : [];
  return voices.filter(({ problem }) => !problem).map(({ id }) => id);
}

/**
 * @param {string} path
 * @param {Record<string, string>} [headers]
 */
function get(path, headers) {
  return fetch(path, { headers, cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) }).catch(
    () => null,
  );
}
