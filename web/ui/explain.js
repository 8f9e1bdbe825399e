// What the page says about failures, warnings and about the engine.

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
      "The server ends a call in which it hears nothing. Start a new one, and check that it is not muted.",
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
  ["idle_ending", "To keep it, unmute and speak, or type."],
  ["call_ending", "Finish what you are saying. You can then start a new call."],
  ["server_stopping", "Finish what you are saying, and call again once it is back."],
]);

const WARNINGS = new Map(
  Object.entries({
    context_trimmed: "This call is getting long, so the assistant no longer remembers how it began.",
    text_cut: "A text was too long for the assistant, so it has read only a part.",
    transcript_lost:
      "Some of your words could not be written down. If the assistant missed them, say them again.",
    chat_failed: "The assistant could not answer just now. Ask again in a moment.",
    slow_connection:
      "The connection could not keep up, and some of your words were lost. Please say them again.",
  }),
);

/** @param {{code: string, message: string}} warning */
export function explainWarning({ code, message }) {
  return WARNINGS.get(code) ?? message;
}

/**
 * @param {{code: string, message: string}} warning whose message says how long is left
 * @returns {string | undefined} nothing unless it foretells the call's end
 */
export function explainEnding({ code, message }) {
  return ENDINGS.has(code) ? `${message} ${ENDINGS.get(code)}` : undefined;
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
