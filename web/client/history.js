import { OUTPUT_RATE } from "./rates.js";

/** @import { ClientEvent, HistoryMessage } from "./index.js" */
/** @typedef {HistoryMessage & {key?: string}} Entry */

// The server's limits.
const MAX_MESSAGES = 512;
const MAX_CHARACTERS = 2 ** 20;
const MAX_TEXT_CHARACTERS = 4096;
const SLACK_MS = 300; // a player's latest report can be this old

/** The conversation so far. Beyond the limits it forgets its oldest messages, and system messages last. */
export class History {
  /** @type {Entry[]} */
  #entries;
  #texts = 0;
  /** The latest reply, which the caller may not have heard to its end. */
  #reply = newReply(0);

  /** @param {HistoryMessage[]} earlier */
  constructor(earlier) {
    this.#entries = earlier.map((message) => ({ ...message, key: undefined }));
  }

  /** @returns {HistoryMessage[]} */
  get messages() {
    const latest = `reply-${this.#reply.number}`;
    return this.#entries
      .map(({ role, content, key }) => ({
        role,
        content: (key === latest ? this.#heard(content) : content).trim(),
      }))
      .filter(({ content }) => content);
  }

  /** @param {string} content */
  addText(content) {
    const key = `text-${++this.#texts}`; // the server also counts a text that it refuses
    if ([...content].length <= MAX_TEXT_CHARACTERS) this.#add({ role: "user", content, key });
  }

  /**
   * @param {number} reply
   * @param {number} ms
   */
  notePlayed(reply, ms) {
    if (reply === this.#reply.number) this.#reply.playedMs = ms;
  }

  /** @param {ClientEvent} event */
  follow(event) {
    if ("reply" in event && event.reply > this.#reply.number) this.#reply = newReply(event.reply);
    const reply = this.#reply;
    const key = "reply" in event ? `reply-${event.reply}` : "item" in event ? `item-${event.item}` : "";
    const find = () => this.#entries.findLast((entry) => entry.key === key);
    const isLatest = key === `reply-${reply.number}`;
    switch (event.type) {
      case "audio":
        if (isLatest) reply.audioMs += (1000 * event.samples.length) / OUTPUT_RATE;
        break;
      case "buffered":
        if (isLatest) reply.audioMs = event.ms;
        break;
      case "played":
        this.notePlayed(event.reply, event.ms);
        break;
      case "text": {
        const entry =
          find() ?? this.#add({ role: "assistant", content: "", key }, [`text-${event.before?.text}`]);
        if (isLatest) reply.pieces.push({ at: entry.content.length, ms: reply.audioMs });
        entry.content += event.text;
        this.#trim();
        break;
      }
      case "flush":
        reply.flushed ||= isLatest;
        break;
      case "reply_end":
        reply.ended ||= isLatest && !reply.flushed;
        break;
      case "truncated":
        Object.assign(find() ?? {}, { content: event.text });
        if (isLatest) reply.audioMs = 0; // the server has said what was heard
        break;
      case "transcript": {
        const later = [`reply-${event.before?.reply}`, `text-${event.before?.text}`];
        (find() ?? this.#add({ role: "user", content: event.text, key }, later)).content = event.text;
      }
    }
  }

  /**
   * The pieces of the latest reply whose audio has been played to its end.
   *
   * @param {string} text
   */
  #heard(text) {
    const { audioMs, playedMs = audioMs, pieces, ended } = this.#reply;
    if (!audioMs || (ended && playedMs + SLACK_MS >= audioMs)) return text;
    return text.slice(0, pieces.findLast(({ ms }) => ms <= playedMs + SLACK_MS)?.at ?? 0);
  }

  /**
   * @param {Entry} entry
   * @param {(string | undefined)[]} [later] the keys of entries that it goes before
   */
  #add(entry, later = []) {
    const index = this.#entries.findIndex(({ key }) => later.includes(key));
    this.#entries.splice(index < 0 ? this.#entries.length : index, 0, entry);
    this.#trim();
    return entry;
  }

  #trim() {
    const entries = this.#entries;
    const characters = () => entries.reduce((sum, { content }) => sum + content.length, 0);
    while (entries.length > MAX_MESSAGES || characters() > MAX_CHARACTERS) {
      const oldest = entries.slice(0, -1).findIndex(({ role }) => role !== "system");
      entries.splice(Math.max(0, oldest), 1);
    }
  }
}

/** @param {number} number */
function newReply(number) {
  return {
    number,
    audioMs: 0,
    /** @type {number | undefined} */
    playedMs: undefined,
    /** @type {{at: number, ms: number}[]} where each begins, in the text and in the audio */
    pieces: [],
    flushed: false,
    ended: false,
  };
}
