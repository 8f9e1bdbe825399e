// What the page must know of its server before a call: whether it is ready, and its key.

import { CallError } from "./call-error.js";
import { recall, remember } from "./storage.js";

const READY_TIMEOUT_MS = 10_000;

/**
 * Resolves if the server can take a call. A refused WebSocket tells a script nothing, so this asks over HTTP.
 *
 * @returns {Promise<import("./client/index.js").Engine>} empty if the server does not describe its engine
 */
export async function checkReady() {
  const signal = AbortSignal.timeout(READY_TIMEOUT_MS);
  const response = await fetch("readyz", { cache: "no-store", signal }).catch(() => null);
  if (response?.status === 503) throw new CallError("not_ready");
  if (!response?.ok) throw new CallError("unreachable");
  const status = await response.json().catch(() => null);
  return status?.engine ?? {};
}

/** @param {string} link a subprotocol cannot hold other characters than these, and no key has them */
export function keyIn(link) {
  return /#key=([\w-]{1,200})/.exec(link)?.[1];
}

/** An installed page starts with the link that it was installed from, or none, so a stored key may be the newer. */
export function keysToTry() {
  const keys = [keyIn(location.hash), keyIn(`#key=${recall("key").key ?? ""}`)];
  return [...new Set(keys)].filter((key) => key !== undefined);
}

/** @param {string} key */
export function rememberKey(key) {
  remember("key", { key });
}
