const DOWNLOAD_MS = 60_000;

/** @param {string} id */
export function element(id) {
  const found = document.getElementById(id);
  if (!found) throw new Error(`The page has no #${id}`);
  return found;
}

/**
 * An input, a select, a textarea or a button.
 *
 * @param {string} id
 */
export function control(id) {
  return /** @type {HTMLInputElement} */ (element(id));
}

/**
 * Leaves equal text alone, since a live region announces every change.
 *
 * @param {string} id
 * @param {string} text
 */
export function setText(id, text) {
  const target = element(id);
  if (target.textContent !== text) target.textContent = text;
}

/**
 * @param {string} id of a select
 * @param {[value: string, name: string][]} choices
 * @param {string} chosen if that is not among them, the first is shown
 */
export function setChoices(id, choices, chosen) {
  element(id).replaceChildren(
    ...choices.map(([value, name]) => new Option(name, value, false, value === chosen)),
  );
}

/** @param {string} id */
export function dialog(id) {
  return /** @type {HTMLDialogElement} */ (element(id));
}

/**
 * @param {string} name
 * @param {Blob} file
 */
export function download(name, file) {
  const href = URL.createObjectURL(file);
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
}
