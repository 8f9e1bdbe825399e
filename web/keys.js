// The keys that the page has been given. Any of them may be a token.
//
// A key that has worked is stored for all tabs. A token, or a key that is yet to be tried, stays with its tab.
// Each has the time when it was given, so the newest wins, and forgetting outdates whatever any tab still holds.

import { isKey, isToken } from "./client/keys.js";
import { forget, recall, remember } from "./storage.js";

/** @typedef {{keys: string[], at: number}} Given the readings of one key or link */

/** @type {Given | undefined} */
let given = recallGiven();

/**
 * @param {string} text a key, or a link with one, since an installed page has no address bar to put that in
 * @returns {boolean} whether it can be either
 */
export function enterKey(text) {
  const keys = /^(https?:\/\/|#key=)/.test(text) ? keysIn(text) : [text].filter(isKey);
  if (keys.length) hold({ keys, at: now() });
  return keys.length > 0;
}

/**
 * Moves a key out of the address, where the back button and anyone who looks would find it.
 *
 * @returns {boolean} false if the address has something in a key's place that cannot be one
 */
export function takeKeyFromAddress() {
  const { hash } = location;
  if (!hash.startsWith("#key=")) return true;
  history.replaceState(null, "", location.pathname + location.search);
  // A page that Safari has installed starts at the same address every time, so that key is new only once.
  const repeated = "standalone" in navigator && navigator.standalone && Object.keys(recall("key")).length > 0;
  return Boolean(repeated) || enterKey(hash);
}

/** What this tab was given, unless a newer key has been stored or all have been forgotten. */
export function givenKeys() {
  if (given && given.at <= storedAt()) hold(undefined);
  return given?.keys ?? [];
}

export function storedKeys() {
  return [recall("key").key].filter(isKey);
}

/** @param {string} key that the server took. A token is not stored, since it would push a key out and soon expire */
export function keyWorked(key) {
  if (!givenKeys().includes(key) || isToken(key)) return;
  if (remember("key", { key, at: given?.at })) hold(undefined);
}

/** @param {string[]} keys from `givenKeys`, which the server refused or has no use for */
export function dropKeys(keys) {
  if (keys === given?.keys) hold(undefined);
}

export function forgetKeys() {
  const at = now();
  hold(undefined);
  forget("key"); // first, since a full storage may refuse any write
  remember("key", { at });
  history.replaceState(null, "", location.pathname + location.search);
}

/** @param {Given | undefined} keys */
function hold(keys) {
  given = keys;
  if (keys) remember("given", keys, "sessionStorage");
  else forget("given", "sessionStorage");
}

function recallGiven() {
  const { keys, at } = recall("given", "sessionStorage");
  return Array.isArray(keys) && typeof at === "number" ? { keys: keys.filter(isKey), at } : undefined;
}

function storedAt() {
  return Number(recall("key").at) || 0;
}

/** Later than what is stored, even if the clock has been set back. */
function now() {
  return Math.max(Date.now(), storedAt() + 1);
}

/**
 * @param {string} link
 * @returns {string[]} both readings, since a % may begin an escape or belong to the key
 */
function keysIn(link) {
  const written = /#key=(.*)/.exec(link)?.[1] ?? "";
  const decoded = written.replace(/%([\da-f]{2})/gi, (_, hex) => String.fromCharCode(parseInt(hex, 16)));
  return [...new Set([decoded, written])].filter(isKey);
}
