/** @import { ClientEvent } from "./client/index.js" */

// No event says that a model has chosen to stay silent, which in full duplex it often does.
const PATIENCE_MS = { fullDuplex: 4000, inTurns: 45_000 };
const NO_REPLY = ["bad_text", "chat_failed", "no_reply"];

/** Whether the caller has had a turn that the assistant has yet to begin answering. */
export class Expectation {
  waiting = false;
  fullDuplex = false;
  #onGiveUp;
  #latestReply = 0;
  #timer = 0;

  /** @param {() => void} onGiveUp */
  constructor(onGiveUp) {
    this.#onGiveUp = onGiveUp;
  }

  begin() {
    this.end();
    this.waiting = true;
    const giveUp = () => {
      this.end();
      this.#onGiveUp();
    };
    this.#timer = setTimeout(giveUp, PATIENCE_MS[this.fullDuplex ? "fullDuplex" : "inTurns"]);
  }

  end() {
    this.waiting = false;
    clearTimeout(this.#timer);
  }

  /** @param {ClientEvent} event */
  follow(event) {
    if (event.type === "transcript" && event.text.trim() && !event.before?.reply) this.begin();
    if (event.type === "warning" && NO_REPLY.includes(event.code)) this.end();
    if ((event.type === "text" || event.type === "audio") && event.reply > this.#latestReply) {
      this.#latestReply = event.reply;
      this.end();
    }
  }
}
