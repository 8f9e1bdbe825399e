// What the page remembers. Storage may be forbidden, full, or written by another version, and none of that is fatal.

const VERSION = 1;

/** @typedef {"localStorage" | "sessionStorage"} Store the second lasts as long as the tab */

/**
 * @param {string} name
 * @param {Store} [store]
 * @returns {Record<string, unknown>} unchecked, and empty if nothing of this version is stored
 */
export function recall(name, store = "localStorage") {
  try {
    const { version, ...fields } = JSON.parse(globalThis[store].getItem(`duplex-server.${name}`) ?? "{}");
    return version === VERSION ? fields : {};
  } catch {
    return {};
  }
}

/**
 * @param {string} name
 * @param {object} fields
 * @param {Store} [store]
 * @returns {boolean} whether the browser took them
 */
export function remember(name, fields, store = "localStorage") {
  try {
    globalThis[store].setItem(`duplex-server.${name}`, JSON.stringify({ version: VERSION, ...fields }));
    return true;
  } catch {
    return false;
  }
}

/**
 * @param {string} name
 * @param {Store} [store]
 */
export function forget(name, store = "localStorage") {
  try {
    globalThis[store].removeItem(`duplex-server.${name}`);
  } catch {
    // Where storage is forbidden, there is nothing in it.
  }
}

/**
 * @param {string} name
 * @param {() => void} onChange by another tab, or perhaps while this page was kept for the back button
 */
export function watch(name, onChange) {
  addEventListener("storage", ({ key }) => (key === null || key === `duplex-server.${name}`) && onChange());
  addEventListener("pageshow", ({ persisted }) => persisted && onChange());
}
