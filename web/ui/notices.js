import { setText } from "./dom.js";
import { explainEnding } from "./explain.js";

const ACTIVITY = ["text", "audio", "transcript", "paused"];

/** What stays on the page for as long as it is true: that the call is recorded, and that it is about to end. */
export class Notices {
  /** @type {Map<string, string>} by the warning's code */
  #endings = new Map();

  /**
   * @param {import("../client/index.js").ClientEvent} event
   * @returns {boolean} whether it was a warning that is now shown
   */
  follow(event) {
    if (event.type === "ready" && event.recording) setText("recording", "This call is being recorded");
    if (ACTIVITY.includes(event.type)) this.noteActivity();
    if (event.type !== "warning") return false;
    const words = explainEnding(event);
    if (words) this.#endings.set(event.code, words);
    this.#show();
    return words !== undefined;
  }

  /** The server does not say when a call has ceased to be idle. */
  noteActivity() {
    if (this.#endings.delete("idle_ending")) this.#show();
  }

  clear() {
    this.#endings.clear();
    this.#show();
    setText("recording", "");
  }

  #show() {
    setText("ending", [...this.#endings.values()].at(-1) ?? "");
  }
}
