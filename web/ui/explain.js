// What the page says about failures and about the engine.

/** @type {[string, string]} */
const FULL = ["The server is full", "It is holding as many calls as it can. Try again when one has ended."];

/** @type {Map<string, [title: string, advice: string]>} */
const FAILURES = new Map(
  Object.entries({
    insecure_origin: [
      "This address cannot use the microphone",
      "Browsers allow it only over HTTPS or on localhost. Start the server with --share and open the link " +
        "that it prints, or put it behind HTTPS.",
    ],
    unauthorized: [
      "This server needs its link",
      "Scan the code or open the whole link that the server printed. The link changes each time it starts.",
    ],
    unsupported_browser: [
      "This browser cannot make calls",
      "It lacks the audio features that a call needs. Use a current Chrome, Edge, Firefox or Safari.",
    ],
    microphone_denied: [
      "The microphone is blocked",
      "Allow it for this site, from the icon beside the address bar, and start the call again.",
    ],
    microphone_missing: ["No microphone was found", "Connect one and start the call again."],
    microphone_busy: [
      "The microphone could not be opened",
      "Another app may be using it. Close that app and start the call again.",
    ],
    microphone_lost: [
      "The microphone stopped",
      "It was unplugged, or its permission was withdrawn. Check it and start a new call.",
    ],
    audio_failed: ["Sound stopped working", "The browser's audio processing failed. Reload the page."],
    start_failed: ["The call could not start", "Reload the page and try again."],
    not_ready: [
      "The server is still loading",
      "It takes calls once its model is ready, which can be minutes on a first start. Try again shortly.",
    ],
    unreachable: [
      "The server cannot be reached",
      "Check your connection, that the server is running, and that any proxy before it passes WebSockets.",
    ],
    queue_full: FULL,
    worker_busy: FULL,
    dropped: ["The call was dropped", "The connection to the server was lost. Start a new call to go on."],
    resume_failed: [
      "The call is gone",
      "The connection came back, but the server no longer has this call. Start a new one to go on.",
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

/** @param {import("../call-error.js").CallError} error */
export function explainFailure({ code, message }) {
  const [title, advice] = FAILURES.get(code) ?? ["The server ended the call", "Start a new call to go on."];
  return { title, advice, detail: message || (FAILURES.has(code) ? "" : code) };
}

/** @param {import("../client/index.js").Engine} engine */
export function explainEngine({ name, scripted, speech }) {
  const notes = [];
  if (name === "cascade") notes.push("This is the CPU engine, a small fallback. It can be wrong.");
  if (scripted) notes.push("This server runs random weights by a script, so its answers are noise.");
  if (speech === false) notes.push("Speech is off on this server: answers come as text only.");
  return notes.join(" ");
}
