// What the page must know of its server before a call: whether it is ready, what lets the page in, its agents and its voices.

import { CallError } from "./call-error.js";
import { isToken, requestToken } from "./client/keys.js";
import { dropKeys, givenKeys, keyWorked, storedKeys } from "./keys.js";

const TIMEOUT_MS = 10_000;

/**
 * @typedef {object} Server
 * @property {import("./client/index.js").Engine} engine empty if the server does not describe it
 * @property {boolean} needsKey
 */

/**
 * @typedef {object} Access
 * @property {string} [token] for a call
 * @property {Record<string, string> | null} headers for the HTTP API, which a token does not open
 */

/**
 * Resolves if the server can take a call. A refused WebSocket tells a script nothing, so this asks over HTTP.
 *
 * @returns {Promise<Server>}
 */
export async function checkReady() {
  const status = await askReady();
  return { engine: status.engine ?? {}, needsKey: status.needs_key === true };
}

/**
 * Tries what this tab was given, and then the stored key.
 *
 * @param {Server} server
 * @param {(reason: string) => void} onFallback the first was refused, but the second works
 * @returns {Promise<Access>}
 */
export async function gainAccess({ needsKey }, onFallback) {
  const given = givenKeys();
  if (!needsKey) {
    dropKeys(given);
    return { headers: {} };
  }
  let refusal = new CallError("needs_key");
  for (const key of new Set([...given, ...storedKeys()])) {
    const isGiven = given.includes(key);
    if (!isGiven) dropKeys(given);
    const answer = await (isToken(key) ? checkToken(key) : requestToken(location.href, key));
    if ("token" in answer) {
      if (isGiven) keyWorked(key);
      else if (given.length) onFallback(refusal.message);
      return { token: answer.token, headers: isToken(key) ? null : bearer(key) };
    }
    const error = new CallError(answer.code, answer.message);
    if (answer.code !== "unauthorized") throw error;
    if (refusal.code === "needs_key") refusal = error;
  }
  dropKeys(given);
  throw refusal;
}

/**
 * @param {"agents" | "voices"} kind
 * @param {Access} access
 * @returns {Promise<string[] | null>} the names of those that can be used, if the page can list them
 */
export async function listNames(kind, { headers }) {
  const response = headers && (await get(`v1/${kind}`, headers));
  /** @type {{id: string, problem?: string}[] | undefined} */
  const listed = (await response?.json().catch(() => null))?.data;
  return Array.isArray(listed) ? listed.filter(({ problem }) => !problem).map(({ id }) => id) : null;
}

/**
 * @param {string} token
 * @returns {ReturnType<typeof requestToken>}
 */
async function checkToken(token) {
  const status = await askReady(bearer(token));
  // A key may look like a token, and only a key is told of the calls.
  if (status.token === "valid" || "calls" in status) return { token };
  return { code: "unauthorized", message: `The token ${status.token ? "has expired" : "is wrong"}.` };
}

/** @param {Record<string, string>} [headers] */
async function askReady(headers) {
  const response = await get("readyz", headers);
  if (response?.status === 503) throw new CallError("not_ready");
  if (!response?.ok) throw new CallError("unreachable");
  return (await response.json().catch(() => null)) ?? {};
}

/** @param {string} key */
function bearer(key) {
  return { Authorization: `Bearer ${key}` };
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
