// What both sides have said in a call.

/** @import { ClientEvent, HistoryMessage } from "../client/index.js" */

import { OUTPUT_RATE } from "../client/rates.js";

// The server's limits on a history.
const MAX_MESSAGES = 512;
const MAX_CHARACTERS = 2 ** 20;

/**
 * @typedef {object} Turn as it is stored
 * @property {"caller" | "assistant"} side
 * @property {string} text
 * @property {keyof typeof MARKS} [mark]
 * @property {string} [unheard] the rest of a reply, which was written but never played
 */

/** @typedef {Turn & {key?: string, growing?: boolean}} LiveTurn never changed, only replaced */

/**
 * @typedef {object} Speech of a reply that has not been heard to its end
 * @property {{at: number, ms: number}[]} pieces where each begins, in the text and in the audio
 * @property {number} audioMs
 * @property {number} playedMs
 * @property {"open" | "ended" | "flushed"} state
 */

const MARKS = {
  interrupted: "interrupted",
  incomplete: "incomplete",
  cut: "cut off",
  unsent: "not sent",
  refused: "refused",
};

export class Transcript {
  /** @type {LiveTurn[]} */
  live = [];
  #onChange;
  /** @type {Map<number, Speech>} by reply */
  #speech = new Map();
  #texts = 0;

  /** @param {() => void} onChange of `live` or `turns` */
  constructor(onChange) {
    this.#onChange = onChange;
  }

  /** @returns {Turn[]} as they would stand if the call ended now, which a crash may do at any time */
  get turns() {
    const unfinished = new Map([...this.#speech].map(([reply, speech]) => [`reply-${reply}`, speech]));
    return this.live.map(({ key = "", side, text, mark }) => {
      const speech = unfinished.get(key);
      if (!speech) return { side, text, ...(mark && { mark }) };
      const at =
        (speech.audioMs ? speech.pieces.find(({ ms }) => ms >= speech.playedMs)?.at : null) ?? Infinity;
      const rest = at < text.length && { unheard: text.slice(at) };
      return { side, text: text.slice(0, at), mark: mark === "interrupted" ? mark : "cut", ...rest };
    });
  }

  /** @param {ClientEvent} event */
  follow(event) {
    switch (event.type) {
      case "transcript": {
        const later = [`reply-${event.before?.reply}`, `text-${event.before?.text}`];
        return this.#put(`item-${event.item}`, "caller", { text: event.text }, later);
      }
      case "text":
        return this.#addReply(event.reply, event.text, event.before?.text);
      case "audio":
        this.#speechOf(event.reply).audioMs += (1000 * event.samples.length) / OUTPUT_RATE;
        return;
      case "buffered":
        this.#speechOf(event.reply).audioMs = event.ms;
        return;
      case "reply_end":
        return this.#endReply(event.reply, event.incomplete);
      case "flush":
        return this.#flush(event.reply);
      case "truncated":
        this.#speech.delete(event.reply);
        if (!this.#find(`reply-${event.reply}`)) return;
        return this.#put(`reply-${event.reply}`, "assistant", { text: event.text, mark: "interrupted" });
      case "warning":
        if (event.code === "bad_text") this.#markRefused();
    }
  }

  /** @param {string} text */
  addTyped(text) {
    this.#put(`text-${++this.#texts}`, "caller", { text });
  }

  /** @param {number} [delivered] how many typed texts the server is known to have; all, unless it is given */
  markUnsent(delivered = this.#texts) {
    this.live = this.live.map((turn) => {
      const number = turn.key?.startsWith("text-") && turn.mark !== "refused" && Number(turn.key.slice(5));
      const mark = number && number > delivered ? "unsent" : undefined;
      return number && mark !== turn.mark ? { ...turn, mark } : turn;
    });
    this.#onChange();
  }

  /** @param {{playing: boolean, reply: number, playedMs: number}} player */
  notePlayed({ playing, reply: latest, playedMs }) {
    for (const [reply, speech] of this.#speech) {
      if (reply === latest) speech.playedMs = playedMs;
      if (speech.state !== "ended" || reply > latest || (reply === latest && playing)) continue;
      this.#speech.delete(reply);
      this.#onChange();
    }
  }

  /**
   * @param {number} reply
   * @param {string} more
   * @param {number} [beforeText]
   */
  #addReply(reply, more, beforeText) {
    const text = this.#find(`reply-${reply}`)?.text ?? "";
    const speech = this.#speechOf(reply);
    // A piece's first sound arrives before its text, so the first piece would seem to start late.
    speech.pieces.push({ at: text.length, ms: text ? speech.audioMs : 0 });
    this.#put(`reply-${reply}`, "assistant", { text: text + more, growing: true }, [`text-${beforeText}`]);
  }

  /**
   * @param {number} reply
   * @param {boolean} incomplete
   */
  #endReply(reply, incomplete) {
    const speech = this.#speech.get(reply);
    if (speech?.state === "open") speech.state = "ended";
    if (!speech?.audioMs) this.#speech.delete(reply);
    const mark = this.#find(`reply-${reply}`)?.mark ?? (incomplete ? "incomplete" : undefined);
    this.#put(`reply-${reply}`, "assistant", { growing: false, mark });
  }

  /** @param {number} latest which is dropped with those before it */
  #flush(latest) {
    const waiting = [...this.#speech].filter(([reply, { state }]) => reply <= latest && state !== "flushed");
    for (const [, speech] of waiting) speech.state = "flushed";
    for (const reply of new Set([latest, ...waiting.map(([reply]) => reply)])) {
      this.#put(`reply-${reply}`, "assistant", { mark: "interrupted", growing: false });
    }
  }

  /** The warning does not say which text was too long, so it is the longest that has had no reply. */
  #markRefused() {
    const unanswered = this.live.slice(this.live.findLastIndex(({ side }) => side === "assistant") + 1);
    const typed = unanswered.filter(({ key, mark }) => key?.startsWith("text-") && !mark);
    const [longest] = typed.sort((a, b) => b.text.length - a.text.length);
    if (longest?.key) this.#put(longest.key, "caller", { mark: "refused" });
  }

  /** @param {number} reply */
  #speechOf(reply) {
    const speech = this.#speech.get(reply) ?? { pieces: [], audioMs: 0, playedMs: 0, state: "open" };
    this.#speech.set(reply, speech);
    return speech;
  }

  /** @param {string} key */
  #find(key) {
    return this.live.findLast((turn) => turn.key === key);
  }

  /**
   * Adds or changes a turn. One that is left without words is removed.
   *
   * @param {string} key
   * @param {Turn["side"]} side
   * @param {Partial<LiveTurn>} changes
   * @param {(string | undefined)[]} [later] the keys of turns that a new one goes before
   */
  #put(key, side, changes, later = []) {
    const known = this.#find(key);
    const turn = { key, side, text: "", ...known, ...changes };
    turn.text = turn.text.trimStart();
    const index = known
      ? this.live.lastIndexOf(known)
      : this.live.findIndex((each) => later.includes(each.key));
    this.live.splice(index < 0 ? this.live.length : index, known ? 1 : 0, ...(turn.text ? [turn] : []));
    this.#onChange();
  }
}

/** @param {Turn} turn */
export function speakerOf({ side }) {
  return side === "caller" ? "You" : "Assistant";
}

/** @param {Turn[]} turns */
export function toText(turns) {
  const lines = turns.map((turn) => {
    const rest = turn.unheard ? `; not heard: ${turn.unheard.trim()}` : "";
    const words = [turn.text.trim(), turn.mark && `[${MARKS[turn.mark]}${rest}]`].filter(Boolean);
    // Indented, so that a line within a turn cannot pass for another turn.
    return `${speakerOf(turn)}: ${words.join(" ").replaceAll("\n", "\n  ")}\n`;
  });
  return lines.join("");
}

/**
 * @param {Turn[]} turns
 * @returns {{history: HistoryMessage[], whole: boolean}} the latest words that reached the other side
 */
export function toHistory(turns) {
  const said = turns.filter(({ text, mark }) => text.trim() && mark !== "unsent" && mark !== "refused");
  let room = MAX_CHARACTERS;
  const latest = said.slice(-MAX_MESSAGES);
  const tooOld = latest.findLastIndex(({ text }) => {
    room -= text.length;
    return room < 0;
  });
  /** @type {HistoryMessage[]} */
  const history = latest
    .slice(tooOld + 1)
    .map(({ side, text }) => ({ role: side === "caller" ? "user" : "assistant", content: text.trim() }));
  return { history, whole: history.length === said.length };
}
