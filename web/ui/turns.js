import { speakerOf } from "../calls/transcript.js";

/** @import { LiveTurn } from "../calls/transcript.js" */

const FOLLOW_WITHIN_PX = 48;

/** A conversation that keeps its newest words in view. */
export class Turns {
  #log;
  /** @type {LiveTurn[]} */
  #shown = [];
  #following = true;
  #frame = 0;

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
   * @param {LiveTurn[]} turns
   * @param {boolean} [toEnd] even if the reader has scrolled back
   */
  show(turns, toEnd = false) {
    const paragraphs = [...this.#log.children];
    for (const extra of paragraphs.slice(turns.length)) extra.remove();
    turns.forEach((turn, i) => {
      if (i >= paragraphs.length) this.#log.append(paragraphOf(turn));
      else if (turn !== this.#shown[i]) paragraphs[i].replaceWith(paragraphOf(turn));
    });
    this.#shown = [...turns];
    this.#following ||= toEnd;
    this.#follow();
  }

  showLatest() {
    this.show(this.#shown, true);
  }

  /** @param {boolean} announced whether screen readers read new turns aloud unasked */
  announce(announced) {
    this.#log.setAttribute("aria-live", announced ? "polite" : "off");
  }

  #follow() {
    // Once a frame, since it lays the whole conversation out.
    cancelAnimationFrame(this.#frame);
    this.#frame = requestAnimationFrame(() => {
      if (this.#following) this.#log.scrollTop = this.#log.scrollHeight;
    });
  }
}

/** @param {LiveTurn} turn whose words are untrusted, so they are only ever text */
export function paragraphOf(turn) {
  const className = [turn.side, turn.mark].filter(Boolean).join(" ");
  const paragraph = Object.assign(document.createElement("p"), { className, dir: "auto" });
  paragraph.dataset.speaker = speakerOf(turn);
  // Screen readers wait for the whole turn, instead of reading it again as it grows.
  if (turn.growing) paragraph.ariaBusy = "true";
  paragraph.append(turn.text);
  if (turn.unheard) {
    paragraph.append(
      Object.assign(document.createElement("s"), { textContent: turn.unheard, title: "Not heard" }),
    );
  }
  return paragraph;
}
