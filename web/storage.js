// What the page remembers. Storage may be forbidden, full, or written by another version, and none of that is fatal.

const VERSION = 1;

/**
 * @param {string} name
 * @returns {Record<string, unknown>} unchecked, and empty if nothing of this version is stored
 */
export function recall(name) {
  try {
    const { version, ...fields } = JSON.parse(localStorage.getItem(`duplex-server.${name}`) ?? "{}");
    return version === VERSION ? fields : {};
  } catch {
    return {};
  }
}

/**
 * @param {string} name
 * @param {object} fields
 * @returns {boolean} whether the browser took them
 */
export function remember(name, fields) {
  try {
    localStorage.setItem(`duplex-server.${name}`, JSON.stringify({ version: VERSION, ...fields }));
    return true;
  } catch {
    return false;
  }
}
