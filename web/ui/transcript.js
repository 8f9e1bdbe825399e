const MAX_TURNS = 500;
const MAX_TURN_CHARACTERS = 4000;
const FOLLOW_WITHIN_PX = 48;

/** Both sides' words, a paragraph for each turn. They are untrusted, so they are only ever text. */
export class Transcript {
  #log;
  #following = true;
  #texts = 0;

  /** @param {HTMLElement} log the element that scrolls */
  constructor(log) {
    this.#log = log;
    // Someone who has scrolled back to read is not pulled down again.
    let lastTop = 0;
    log.addEventListener("scroll", () => {
      const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_WITHIN_PX;
      if (atEnd || log.scrollTop < lastTop) this.#following = atEnd;
      lastTop = log.scrollTop;
    });
    new ResizeObserver(() => this.#follow()).observe(log);
  }

  /**
   * @param {number} reply
   * @param {string} text
   */
  addReply(reply, text) {
    let turn = this.#find(`reply-${reply}`);
    if (!turn) {
      if (!text.trim()) return;
      turn = this.#add("assistant", `reply-${reply}`);
      // Screen readers wait for the whole turn, instead of reading it again as it grows.
      turn.ariaBusy = "true";
    }
    this.#write(turn, turn.textContent + text);
  }

  /**
   * @param {number} reply
   * @param {string} [heard] the part that was, once the server has said
   */
  interruptReply(reply, heard) {
    const turn = this.#find(`reply-${reply}`);
    if (!turn) return;
    turn.classList.add("interrupted");
    if (heard?.trim() === "") turn.remove();
    else this.#write(turn, heard ?? turn.textContent);
  }

  /** @param {number} reply that the token limit ended */
  markIncomplete(reply) {
    this.#find(`reply-${reply}`)?.classList.add("incomplete");
    this.#follow();
  }

  endReplies() {
    for (const turn of this.#turns) turn.ariaBusy = null;
  }

  /**
   * @param {string} item names a spoken turn, whose earlier text this replaces
   * @param {string} text
   * @param {{reply?: number, text?: number}} [before] what followed it, if the recogniser was late
   */
  addSpoken(item, text, before = {}) {
    const known = this.#find(`item-${item}`);
    if (!text.trim()) return known?.remove();
    const keys = [`reply-${before.reply}`, `text-${before.text}`];
    const later = this.#turns.find(({ dataset }) => keys.includes(dataset.key ?? ""));
    this.#write(known ?? this.#add("caller", `item-${item}`, later), text);
  }

  /** @param {string} text */
  addTyped(text) {
    this.#following = true;
    this.#write(this.#add("caller", `text-${++this.#texts}`), text);
  }

  clear() {
    this.#log.replaceChildren();
    this.#texts = 0;
    this.#following = true;
  }

  /** @param {boolean} announced whether screen readers read new turns aloud unasked */
  announce(announced) {
    this.#log.setAttribute("aria-live", announced ? "polite" : "off");
  }

  toText() {
    const lines = this.#turns.map(({ dataset, textContent, classList }) => {
      const mark = ["interrupted", "incomplete"].find((name) => classList.contains(name));
      return `${dataset.speaker}: ${textContent.trim()}${mark ? ` [${mark}]` : ""}\n`;
    });
    return lines.join("");
  }

  get #turns() {
    return /** @type {HTMLElement[]} */ ([...this.#log.children]);
  }

  /** @param {string} key */
  #find(key) {
    return this.#turns.findLast(({ dataset }) => dataset.key === key);
  }

  /**
   * @param {"caller" | "assistant"} side
   * @param {string} key
   * @param {Element | null} [before]
   */
  #add(side, key, before = null) {
    const turn = Object.assign(document.createElement("p"), { className: side, dir: "auto" });
    Object.assign(turn.dataset, { key, speaker: side === "caller" ? "You" : "Assistant" });
    this.#log.insertBefore(turn, before);
    if (this.#log.childElementCount > MAX_TURNS) this.#log.firstElementChild?.remove();
    return turn;
  }

  /**
   * @param {HTMLElement} turn
   * @param {string} text
   */
  #write(turn, text) {
    turn.textContent = text.trimStart().slice(-MAX_TURN_CHARACTERS);
    this.#follow();
  }

  #follow() {
    if (this.#following) this.#log.scrollTop = this.#log.scrollHeight;
  }
}
