// What the page says about failures, warnings and about the engine.

import { MAX_CALL_AUDIO_MINUTES } from "../calls/recorder.js";

/** @type {[string, string]} */
const FULL = ["The server is full", "It is holding as many calls as it can. {retry}"];

/** @type {Map<string, [title: string, advice: string]>} */
const FAILURES = new Map(
  Object.entries({
    insecure_origin: [
      "This address cannot use the microphone",
      "Browsers allow it only over HTTPS or on localhost. Start the server with --share and open the link " +
        "that it prints, or put it behind HTTPS.",
    ],
    unauthorized: [
      "The key was not accepted",
      "It is wrong or has expired. Enter another key, or the whole link. A shared server's link changes each " +
        "time it starts.",
    ],
    too_many_wrong_keys: ["The server is busy checking keys", "It has had too many wrong ones. {retry}"],
    forbidden: [
      "The server does not allow this address",
      "Open the page at the address that the server printed, or show this to whoever runs it.",
    ],
    key_limit: ["This key has too many calls", "End one of its other calls, or wait for one to end. {retry}"],
    too_many_events: [
      "The page sent too much at once",
      "The server ended the call to protect others. Reload the page and start a new call.",
    ],
    idle_timeout: [
      "The call was idle for too long",
      "The server ends a call in which nobody speaks or types. If you did speak, check your microphone.",
    ],
    call_timeout: [
      "The call reached its time limit",
      "This server limits a call's length. Start a new one to go on.",
    ],
    engine_restarting: [
      "The assistant is restarting",
      "It stopped working, and this call cannot go on. The server is starting it again. {retry}",
    ],
    unsupported_browser: [
      "This browser cannot make calls",
      "It lacks the audio features that a call needs. Use a current Chrome, Edge, Firefox or Safari.",
    ],
    microphone_denied: ["The microphone is blocked", "Allow it from the icon beside the address bar."],
    microphone_missing: ["No microphone was found", "Connect one to talk."],
    microphone_busy: ["The microphone could not be opened", "Another app may be using it."],
    microphone_lost: ["The microphone stopped", "It was unplugged, or its permission was withdrawn."],
    no_sound_device: [
      "The browser could not start any sound",
      "Connect a loudspeaker or headphones to talk.",
    ],
    voice_unavailable: [
      "The voice could not be loaded",
      "Check your connection and try again, or pick another voice in the settings.",
    ],
    queue_lost: [
      "Your place in the queue was lost",
      "The connection to the server stopped answering. Check it, and start the call again.",
    ],
    audio_failed: ["Sound stopped working", "The browser's audio processing failed. Reload the page."],
    start_failed: ["The call could not start", "Reload the page and try again."],
    not_ready: [
      "The server is not ready",
      "It is loading, restarting or stopping. A first start can take minutes. {retry}",
    ],
    unreachable: [
      "The server cannot be reached",
      "Check your connection, that the server is running, and that any proxy before it passes WebSockets.",
    ],
    queue_full: FULL,
    worker_busy: FULL,
    dropped: [
      "The call was dropped",
      "The connection to the server was lost, and nothing that you said since was heard. Start a new call.",
    ],
    resume_failed: [
      "The call is gone",
      "The connection came back, but the server no longer has this call. Nothing that you said meanwhile " +
        "was heard. Start a new call.",
    ],
    pause_timeout: [
      "The pause was too long",
      "The server keeps a paused call for 5 minutes. Start a new one.",
    ],
    invalid_request: ["The server refused the settings", "Change or reset them, and start the call again."],
    timeout: ["The call timed out", "The server ended it. Start a new call to go on."],
    server_shutdown: ["The server shut down", "Start a new call once it is running again."],
  }),
);

const ENDINGS = new Map([
  ["idle_ending", "The call is idle, and ends {when}. Speak or type to keep it."],
  ["pause_ending", "The pause is at its limit, and the call ends {when}. Press Resume to keep it."],
  ["call_ending", "The call reaches this server's time limit {when}. You can then continue it."],
  ["server_stopping", "The server is stopping, and the call ends {when}. You can continue it later."],
  ["reconnecting", "The call ends {when} unless the connection comes back."],
]);

/** @type {Record<import("../calls/recorder.js").Problem, string>} */
const STORE_PROBLEMS = {
  unavailable: "This browser is not keeping the call. Save it before you leave the page.",
  full: "This device has no room to keep the whole call. Save it before you leave the page.",
  audio_limit: `Only the first ${MAX_CALL_AUDIO_MINUTES} minutes of audio are kept. All the words are.`,
  deleted: "This call was deleted, so the rest of it is not kept.",
};

const WARNINGS = new Map(
  Object.entries({
    context_trimmed: "This call is getting long, so the assistant no longer remembers how it began.",
    bad_text: "A message was too long for the assistant, which has not read it. Send it in shorter parts.",
    text_cut: "A text was too long for the assistant, so it has read only a part.",
    transcript_lost:
      "Some of your words could not be written down. If the assistant missed them, say them again.",
    chat_failed: "The assistant could not answer just now. Ask again in a moment.",
    slow_connection:
      "The connection could not keep up, and some of your words were lost. Please say them again.",
  }),
);

export const NOT_A_KEY =
  "That is neither a key nor a whole link. A key has no spaces, and a link has #key= in it.";
export const SPOKE_TOO_EARLY = "If you spoke before the call was connected, please say it again.";
export const UNTRANSCRIBED =
  "What you said aloud earlier was not written down, so the assistant does not know it.";

/** @param {string} reason the server's */
export function explainFallback(reason) {
  return `The new key was not accepted. ${reason} The one that this browser remembers is used instead.`;
}

/** @param {string} reason */
export function explainWebSocket(reason) {
  return `WebRTC did not connect, so this call uses the WebSocket. ${reason}`;
}

/** @param {string} name */
export function explainGoneVoice(name) {
  return `The voice "${name}" is no longer available, so this call has the server's own.`;
}

/** @param {{code: string, message: string}} warning */
export function explainWarning({ code, message }) {
  return WARNINGS.get(code) ?? message;
}

/** @param {string} code of a warning */
export function foretellsEnd(code) {
  return ENDINGS.has(code);
}

/**
 * @param {string} code
 * @param {number} seconds that are left, or infinity if that is not known
 */
export function explainEnding(code, seconds) {
  const time = seconds < 100 ? `in ${seconds}\u00a0s` : `in ${clockTime(seconds)}`;
  return ENDINGS.get(code)?.replace("{when}", seconds > 0 && seconds < Infinity ? time : "soon") ?? "";
}

/** @param {import("../calls/recorder.js").Problem} problem */
export function explainStore(problem) {
  return STORE_PROBLEMS[problem];
}

/**
 * @param {string} what
 * @param {number} length
 * @param {number} limit
 */
export function explainLength(what, length, limit) {
  const [has, most] = [length, limit].map((count) => count.toLocaleString("en"));
  return `This ${what} has ${has} characters, and the limit is ${most}. Shorten it to use it.`;
}

/** @param {number} seconds */
export function clockTime(seconds) {
  const whole = Math.round(seconds);
  return `${Math.floor(whole / 60)}:${String(whole % 60).padStart(2, "0")}`;
}

/** @param {import("../call-error.js").CallError} error */
export function explainFailure({ code, message, retryAfterS }) {
  const [title, advice] = FAILURES.get(code) ?? ["The server ended the call", "Start a new call to go on."];
  const seconds = Math.ceil(retryAfterS ?? 0);
  const retry = seconds > 1 ? `Try again in about ${seconds} seconds.` : "Try again shortly.";
  return {
    title,
    advice: advice.replace("{retry}", retry),
    detail: message || (FAILURES.has(code) ? "" : code),
  };
}

/** @param {import("../client/index.js").Engine} engine */
export function explainEngine({ name, scripted, speech }) {
  const notes = [];
  if (name === "cascade") notes.push("This is the CPU engine, a small fallback. It can be wrong.");
  if (scripted) notes.push("This server runs random weights by a script, so its answers are noise.");
  if (speech === false) notes.push("Speech is off on this server: answers come as text only.");
  return notes.join(" ");
}
