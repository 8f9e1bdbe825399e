// The keys that the page has been given. Any of them may be a token.

import { isKey, isToken } from "./client/keys.js";
import { recall, remember } from "./storage.js";

/** @type {string[]} */
let entered = [];

/**
 * @param {string} text a key, or a link with one, since an installed page has no address bar to put that in
 * @returns {boolean} whether it can be either
 */
export function enterKey(text) {
  const keys = /^(https?:\/\/|#key=)/.test(text) ? keysIn(text) : [text].filter(isKey);
  if (keys.length) entered = keys;
  return keys.length > 0;
}

/** An installed page starts with the link that it was installed from, or none, so a stored key may be the newer. */
export function keysToTry() {
  return [...new Set([...entered, ...keysIn(location.hash), recall("key").key].filter(isKey))];
}

/** @param {string} key a token is not kept, since it soon expires and would push a key out */
export function rememberKey(key) {
  if (!isToken(key)) remember("key", { key });
}

export function forgetKeys() {
  entered = [];
  remember("key", {});
  history.replaceState(null, "", location.pathname + location.search);
}

/**
 * @param {string} link
 * @returns {string[]} both readings, since a % may begin an escape or belong to the key
 */
function keysIn(link) {
  const written = /#key=(.*)/.exec(link)?.[1] ?? "";
  const decoded = written.replace(/%([\da-f]{2})/gi, (_, hex) => String.fromCharCode(parseInt(hex, 16)));
  return [decoded, written].filter(isKey);
}
