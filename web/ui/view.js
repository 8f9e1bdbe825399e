import { Details } from "./details.js";
import { control, element, setText } from "./dom.js";
import { explainEngine, explainFailure, explainLength, explainWarning } from "./explain.js";
import { Notices } from "./notices.js";
import { Turns } from "./turns.js";

/** @import { CallListener, CallStatus } from "../call.js" */
/** @import { CallError } from "../call-error.js" */
/** @import { ClientEvent, Engine } from "../client/index.js" */

const DOUBLE_TAP_MS = 600;
const MAX_MESSAGE_CHARACTERS = 4096; // the server's limit
const LEVEL_RELEASE = 0.85; // per chunk; a meter that falls as fast as it rises flickers

/** @type {Record<CallStatus["state"] | "muted" | "typing" | "idle" | "locked" | "loading" | "failed" | "ended", [label: string, hint: string]>} */
const STATES = {
  idle: ["Ready when you are", "Start a call and just talk."],
  locked: ["This server needs a key", "Enter it below, or open the link that you were given."],
  loading: [
    "Waiting for the server",
    "It is loading, restarting or stopping. A first start can take minutes.",
  ],
  permission: ["Opening the microphone", "Allow it if your browser asks."],
  connecting: ["Connecting", "This takes a moment."],
  queued: ["Waiting for a free line", "The call starts by itself. Until then, no sound is sent."],
  listening: ["Listening", "Go ahead and talk."],
  typing: ["Typed call", "Write your message below."],
  thinking: ["Thinking", "A reply is coming."],
  muted: ["Muted", "It cannot hear you."],
  speaking: ["Speaking", "It can still hear you."],
  paused: ["Paused", "Nothing is sent. Press Resume, or type, to go on."],
  reconnecting: ["Reconnecting", "Keep talking. Your words are sent once it is back."],
  failed: ["Not connected", "The microphone is off."],
  ended: ["Call ended", "The microphone is off."],
};
const WAITING = ["loading", "permission", "connecting", "queued", "reconnecting", "thinking"];
const STILL = ["locked", "muted", "paused", "reconnecting", "failed", "ended"];

/**
 * Shows a call on the page.
 *
 * @implements {CallListener}
 */
export class View {
  preview = /** @type {HTMLVideoElement} */ (element("preview"));
  notices = new Notices();
  #turns = new Turns(element("transcript"));
  /** @type {import("../calls/transcript.js").Turn[]} of the calls that this one continues */
  #earlier = [];
  #details = new Details();
  #connected = false;
  #trimmed = false;

  constructor() {
    this.showState("idle");
    element("message").addEventListener("input", () => this.#checkMessage());
  }

  /**
   * @param {string} button
   * @param {() => void} action
   */
  onPress(button, action) {
    element(button).addEventListener("click", ({ detail: clicks }) => {
      // The second half of a double tap on Start would end the call.
      if (element(button).ariaDisabled !== "true" && !(button === "call" && clicks === 2)) action();
    });
    control(button).disabled = false;
  }

  /**
   * @param {"message" | "key"} box
   * @param {(text: string) => boolean} take returns whether it did; if not, the text stays in the box
   */
  onSubmit(box, take) {
    const input = control(box);
    input.form?.addEventListener("submit", (event) => {
      event.preventDefault();
      const text = input.value.trim();
      if (text && (box === "key" || this.#checkMessage()) && take(text)) input.value = "";
    });
  }

  /** @param {Engine} engine only what it can use is shown */
  offer(engine) {
    element("camera").hidden = !engine.vision;
    element("screen").hidden = !(engine.vision && navigator.mediaDevices?.getDisplayMedia);
    this.#details.showEngine(engine);
  }

  /** Ending a call puts other buttons under the finger, so for a moment they ignore it. */
  ignoreSecondTap() {
    const buttons = document.querySelectorAll(
      "#call, #camera, #screen, #after-call button, #kept-note button",
    );
    for (const button of buttons) button.ariaDisabled = "true";
    setTimeout(() => {
      for (const button of buttons) button.ariaDisabled = null;
    }, DOUBLE_TAP_MS);
  }

  /**
   * Replaces the conversation on the page.
   *
   * @param {import("../calls/transcript.js").Turn[] | null} turns
   */
  showConversation(turns) {
    this.#earlier = turns ?? [];
    this.#turns.show(this.#earlier, true);
    element("after-call").hidden = !turns;
    if (!turns) this.notices.stand("store", "");
  }

  /** @param {import("../calls/transcript.js").LiveTurn[]} turns */
  onTurns(turns) {
    this.#turns.show([...this.#earlier, ...turns]);
  }

  showLatest() {
    this.#turns.showLatest();
  }

  /**
   * @param {import("../camera.js").Source | null} source
   * @param {boolean} canFlip
   */
  onSource(source, canFlip) {
    document.body.dataset.source = source ?? "none";
    element("camera").ariaPressed = String(source !== null && source !== "screen");
    element("screen").ariaPressed = String(source === "screen");
    element("flip").hidden = !canFlip;
  }

  /**
   * @param {keyof typeof STATES} state
   * @param {{label?: string, hint?: string}} [words] in place of the usual ones
   */
  showState(state, { label = STATES[state][0], hint = STATES[state][1] } = {}) {
    const inCall = !["idle", "locked", "loading", "failed", "ended"].includes(state);
    document.body.dataset.state = state;
    document.body.classList.toggle("in-call", inCall);
    document.body.classList.toggle("waiting", WAITING.includes(state));
    document.body.classList.toggle("still", STILL.includes(state));
    setText("state", label);
    setText("hint", hint);
    setText("call-label", state === "queued" ? "Leave queue" : inCall ? "End call" : "Start call");
  }

  /** @param {CallError} [obstacle] to a call that has not been asked for yet */
  showStandby(obstacle) {
    const loading = obstacle?.code === "not_ready";
    this.showState(loading ? "loading" : obstacle ? "failed" : "idle");
    this.showFailure(loading ? undefined : obstacle);
  }

  /** @param {CallStatus} status */
  onStatus({ state, muted, paused, overWebRtc, queuePosition, microphoneProblem }) {
    const deaf = muted || Boolean(microphoneProblem);
    document.body.classList.toggle("muted", deaf);
    element("mute").classList.toggle("held", deaf);
    setText("mute-label", microphoneProblem ? "Use mic" : muted ? "Unmute" : "Mute");
    element("pause").classList.toggle("held", paused);
    setText("pause-label", paused ? "Resume" : "Pause");
    // Not `disabled`, which would take the keyboard's focus away as soon as it had been pressed.
    element("interrupt").ariaDisabled = String(state !== "speaking");
    control("message").placeholder = microphoneProblem ? "Type here" : "Or type here";
    const problem = microphoneProblem && explainFailure(microphoneProblem);
    this.notices.stand("microphone", problem ? `${problem.title}. ${problem.advice}` : "");
    if (state === "queued") this.showState(state, { label: `Number ${queuePosition} in the queue` });
    else if (deaf && state === "listening") this.showState(microphoneProblem ? "typing" : "muted");
    else if (overWebRtc && state === "reconnecting")
      this.showState(state, { hint: "It cannot hear you until the connection is back." });
    else if (deaf && ["speaking", "reconnecting"].includes(state))
      this.showState(state, { hint: STATES.muted[1] });
    else this.showState(state);
  }

  /** @param {ClientEvent} event */
  onEvent(event) {
    if (this.notices.follow(event)) return;
    switch (event.type) {
      case "warning":
        // A long call is trimmed again and again, and there is nothing to do about it.
        if (event.code === "context_trimmed" && this.#trimmed) return;
        this.#trimmed ||= event.code === "context_trimmed";
        return this.onWarning(explainWarning(event));
      case "ready":
        return this.#begin(event);
      case "metrics":
        return this.#details.showMetrics(event.unit, event.metrics);
    }
  }

  /**
   * @param {number} caller
   * @param {number} assistant
   */
  onLevels(caller, assistant) {
    showLevel("caller-disc", caller, LEVEL_RELEASE);
    showLevel("assistant-disc", assistant, LEVEL_RELEASE);
  }

  /** @param {import("../audio/playback-buffer.js").PlayerStatus} status */
  onPlayer(status) {
    this.#details.showPlayer(status);
  }

  /** @param {boolean | undefined} echoCancellation */
  onMicrophone(echoCancellation) {
    this.#details.showEchoCancellation(echoCancellation);
  }

  /** @param {string} message */
  onWarning(message) {
    this.notices.warn(message);
  }

  /** @param {CallError} [error] */
  onEnd(error) {
    this.showState(error && !this.#connected ? "failed" : "ended");
    this.#connected = false;
    document.body.classList.remove("muted");
    for (const disc of ["caller-disc", "assistant-disc"]) showLevel(disc, 0, 0);
    const focused = document.activeElement;
    for (const id of ["compose", "mute", "pause", "interrupt"]) element(id).hidden = true;
    if (focused?.closest("[hidden]")) element("call").focus();
    setText("engine-note", "");
    this.notices.endCall(error ? explainFailure(error).title : "The call has ended");
    this.showFailure(error);
  }

  /** @param {CallError} [error] without one, the last is taken away */
  showFailure(error) {
    const locked = error?.code === "needs_key"; // nothing has gone wrong yet
    if (locked) this.showState("locked");
    element("failure").hidden = !error || locked;
    element("key-form").hidden = !(locked || error?.code === "unauthorized");
    if (!error || locked) return;
    const { title, advice, detail } = explainFailure(error);
    setText("failure-title", title);
    setText("failure-advice", advice);
    setText("failure-detail", detail);
  }

  /** @returns {boolean} whether the server would take it. If not, it stays whole in its box */
  #checkMessage() {
    const length = [...control("message").value.trim()].length;
    const fits = length <= MAX_MESSAGE_CHARACTERS;
    this.notices.stand("message", fits ? "" : explainLength("message", length, MAX_MESSAGE_CHARACTERS));
    return fits;
  }

  /** @param {Extract<ClientEvent, {type: "ready"}>} ready */
  #begin(ready) {
    const { engine, extensions } = ready;
    this.#connected = true;
    this.#trimmed = false;
    // A screen reader would otherwise say the same words over the assistant's voice.
    this.#turns.announce(engine.speech === false);
    for (const id of ["compose", "mute", "interrupt"]) element(id).hidden = false;
    element("pause").hidden = !extensions.pause;
    this.offer(engine);
    this.#details.begin(ready);
    setText("engine-note", explainEngine(engine));
  }
}

/**
 * @param {string} disc
 * @param {number} level
 * @param {number} release the share of the last level that is kept
 */
function showLevel(disc, level, release) {
  const meter = /** @type {HTMLMeterElement} */ (element(disc).firstElementChild);
  meter.value = Math.max(level, meter.value * release);
  element(disc).style.setProperty("--level", meter.value.toFixed(2));
}
