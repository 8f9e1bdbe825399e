import { dialog, element, setText } from "./dom.js";
import { explainEnding, foretellsEnd } from "./explain.js";

const WARNING_MS = 10_000;
const TICK_MS = 250;
const RESUME_S = { websocket: 30, webrtc: 10 };
/** The event or warning that calls off an ending. Only the server can tell speech from a room's noise. */
const REPRIEVES = new Map([
  ["idle_lifted", "idle_ending"],
  ["unpaused", "pause_ending"],
  ["resumed", "reconnecting"],
]);

/** What the user must not miss, so it moves into whichever drawer is open. */
export class Notices {
  /** @type {Map<string, number>} when the call will end, on the page's clock, by the warning's code */
  #endings = new Map();
  #announced = "";
  #resumeS = RESUME_S.websocket;
  #ticker = 0;
  #warningTimer = 0;

  constructor() {
    const notices = element("notices");
    for (const name of ["settings", "recent"]) {
      const drawer = dialog(name);
      element(`show-${name}`).addEventListener("click", () => {
        drawer.querySelector(".heading")?.after(notices);
        drawer.showModal();
      });
      // The form fills the dialog, so only a press on the backdrop has the dialog as its target.
      drawer.addEventListener("mousedown", ({ target }) => target === drawer && drawer.close());
      drawer.addEventListener("close", () => drawer.contains(notices) && element("failure").before(notices));
    }
  }

  /**
   * @param {import("../client/index.js").ClientEvent} event
   * @returns {boolean} whether it was a warning that has been dealt with
   */
  follow(event) {
    if (event.type === "ready" && event.recording) setText("recording", "This call is being recorded");
    if (event.type === "ready") this.#resumeS = RESUME_S[event.transport];
    if (event.type === "reconnecting") this.#countDown(event.type, this.#resumeS);
    const calledOff = REPRIEVES.get(event.type === "warning" ? event.code : event.type);
    if (calledOff && this.#endings.delete(calledOff)) this.#show();
    if (event.type !== "warning") return false;
    if (!foretellsEnd(event.code)) return calledOff !== undefined;
    this.#countDown(event.code, Number(/([\d.]+) s\b/.exec(event.message)?.[1] ?? Infinity));
    return true;
  }

  /** @param {string} message that goes away by itself */
  warn(message) {
    setText("warning", message);
    clearTimeout(this.#warningTimer);
    this.#warningTimer = setTimeout(() => setText("warning", ""), WARNING_MS);
  }

  /**
   * @param {"microphone" | "message" | "store"} subject
   * @param {string} message that stays until it is replaced
   */
  stand(subject, message) {
    setText(`${subject}-notice`, message);
  }

  /** @param {string} reason for someone who has a drawer in front of the call */
  endCall(reason) {
    this.#endings.clear();
    this.#show();
    setText("recording", "");
    this.stand("microphone", "");
    this.stand("message", "");
    this.warn(element("notices").closest("dialog[open]") ? `${reason}.` : "");
  }

  /**
   * @param {string} code
   * @param {number} seconds
   */
  #countDown(code, seconds) {
    this.#endings.set(code, performance.now() + 1000 * seconds);
    this.#show();
  }

  #show() {
    clearTimeout(this.#ticker);
    const [code, at] = [...this.#endings].sort((a, b) => a[1] - b[1])[0] ?? ["", 0];
    const words = explainEnding(code, Math.ceil((at - performance.now()) / 1000));
    element("ending").hidden = !code;
    setText("ending-shown", words);
    // A screen reader is told once, and not every second.
    if (code !== this.#announced) setText("ending-spoken", words);
    this.#announced = code;
    if (code) this.#ticker = setTimeout(() => this.#show(), TICK_MS);
  }
}
