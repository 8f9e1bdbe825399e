import { missingSupport } from "./audio/devices.js";
import { Call } from "./call.js";
import { CallError } from "./call-error.js";
import { RecentCalls } from "./calls/recent.js";
import { toHistory } from "./calls/transcript.js";
import { Camera } from "./camera.js";
import { installingLosesKey, offerInstalling, putKeyInAddress } from "./install.js";
import { enterKey, forgetKeys, givenKeys, storedKeys, takeKeyFromAddress } from "./keys.js";
import { checkReady, gainAccess, listNames } from "./server.js";
import { Settings } from "./settings.js";
import { watch } from "./storage.js";
import { element, setText } from "./ui/dom.js";
import {
  explainFallback,
  explainGoneVoice,
  explainStore,
  explainWarning,
  explainWebSocket,
  NOT_A_KEY,
  SPOKE_TOO_EARLY,
  UNTRANSCRIBED,
} from "./ui/explain.js";
import { RecentList } from "./ui/recent-list.js";
import { SettingsForm } from "./ui/settings-form.js";
import { View } from "./ui/view.js";
import { nameOf, Voices } from "./voices.js";

/** @import { Conversation } from "./calls/recent.js" */

const RETRY_MS = 2000;
const PASSING = ["not_ready", "unreachable"];

const view = new View();
const camera = new Camera(view.preview, view);
const settings = new Settings((stored) => {
  if (!stored)
    view.onWarning("The browser cannot store the settings, so they last until you leave this page.");
  void call?.configure();
});
const voices = new Voices();
const form = new SettingsForm(settings, voices, useDevice);
const recent = new RecentCalls(showRecent, (problem) => view.notices.stand("store", explainStore(problem)));
const recentList = new RecentList(recent, startCall, (message) => view.onWarning(message));
/** @type {Call | undefined} */
let call;
/** @type {string | undefined} the conversation whose words are on the page */
let shown;
/** @type {Conversation | undefined} the same as it was last read, since a call must start during the click */
let shownWhole;
let retry = 0;
let serverChecks = 0;
let takeKeyBack = () => {};

function toggleCall() {
  if (!call?.active) return startCall();
  call.end();
  view.ignoreSecondTap();
}

/** @param {Conversation} [earlier] to continue */
async function startCall(earlier) {
  if (call?.active) return;
  view.showFailure();
  clearTimeout(retry);
  serverChecks++;
  const started = new Call(view, camera);
  call = started;
  let serverAway = false;
  void started.start(settings.values, async () => {
    const server = await meetServer().catch((error) => {
      serverAway = PASSING.includes(error.code);
      throw error;
    });
    return plan(server, earlier);
  });
  const error = await started.ended;
  if (started.recorder) view.showConversation([...(earlier?.turns ?? []), ...started.transcript.turns]);
  if (serverAway || error?.code === "not_ready") retry = setTimeout(awaitServer, RETRY_MS);
  // The page must hold no words that the user then deletes.
  if (call === started) call = undefined;
  form.show();
  await showRecent();
}

/**
 * @param {Awaited<ReturnType<typeof meetServer>>} server
 * @param {Conversation} [earlier]
 * @returns {import("./call.js").Plan}
 */
function plan({ engine, token }, earlier) {
  const { history, whole } = earlier ? toHistory(earlier.turns) : { history: undefined, whole: true };
  return {
    token,
    async options() {
      const voice =
        engine.voice_cloning && !settings.agent ? await voices.forCall(settings.values.voice) : undefined;
      return { ...settings.optionsFor(engine), voice, history };
    },
    record(transcript, { transcribed, fallback, unheard }, ending) {
      // Not before now, so that a failed attempt to call again leaves the last call's text to read.
      view.notices.stand("store", "");
      view.showConversation(earlier?.turns ?? []);
      const { voice } = settings.values;
      const caveats = [
        fallback && explainWebSocket(fallback),
        unheard && SPOKE_TOO_EARLY,
        engine.voice_cloning && !settings.agent && voices.isGone(voice) && explainGoneVoice(nameOf(voice)),
        !whole && explainWarning({ code: "context_trimmed", message: "" }),
        earlier?.calls.some((each) => !each.transcribed) && UNTRANSCRIBED,
      ].filter(Boolean);
      if (caveats.length) view.onWarning(caveats.join(" "));
      const recorder = recent.record(
        { conversation: earlier?.id, transcribed },
        () => transcript.turns,
        ending,
      );
      shown = recorder.conversation;
      shownWhole = undefined;
      return recorder;
    },
  };
}

/** Shows what the server can do. It is asked before each call, since it may have been started anew. */
async function meetServer() {
  try {
    const server = await checkReady();
    const { engine } = server;
    view.offer(engine);
    form.offer(engine);
    const access = await gainAccess(server, (reason) => view.onWarning(explainFallback(reason)));
    const listingAgents = listNames("agents", access);
    voices.stored = engine.voice_cloning ? await listNames("voices", access) : null;
    form.agents = (await listingAgents) ?? [];
    if (voices.stored || form.agents.length) form.show();
    return { engine, token: access.token };
  } finally {
    showKeys();
  }
}

/** People open the page while a first start is still downloading its models. */
async function awaitServer() {
  clearTimeout(retry);
  const check = ++serverChecks;
  const failure = await meetServer().then(() => undefined, CallError.from);
  if (check !== serverChecks) return;
  if (call?.active) return failure?.code === "unauthorized" ? view.onWarning(failure.message) : undefined;
  view.showStandby(failure);
  if (failure && PASSING.includes(failure.code)) retry = setTimeout(awaitServer, RETRY_MS);
}

async function showRecent() {
  const looked = call ? undefined : shown;
  const conversations = await recentList.show();
  if (call || !looked || looked !== shown || !conversations) return;
  shownWhole = conversations.find(({ id }) => id === shown);
  if (!shownWhole) view.showConversation(null);
}

/**
 * @param {import("./ui/settings-form.js").Device} device
 * @param {string} id
 */
function useDevice(device, id) {
  if (device === "camera" && camera.filming) void camera.open("user", id);
  if (device === "microphone" && call?.active) void call.useMicrophone(id);
  if (device === "loudspeaker" && call?.active) void call.useLoudspeaker(id);
}

/** @param {string} text */
function sendText(text) {
  const taken = call?.sendText(text) ?? false;
  if (taken) view.showLatest();
  else view.onWarning("The message was not sent, since too much is waiting for the connection.");
  return taken;
}

/** @param {string} text */
function useKey(text) {
  const taken = enterKey(text);
  view.onWarning(taken ? "" : NOT_A_KEY);
  if (taken) void awaitServer();
  return taken;
}

function readAddress() {
  if (!takeKeyFromAddress()) view.onWarning(NOT_A_KEY);
  void awaitServer();
}

function onKeysChanged() {
  takeKeyBack();
  voices.stored = null;
  showKeys();
  void awaitServer();
}

function showKeys() {
  element("forget-key").hidden = givenKeys().length + storedKeys().length === 0;
  element("install-field").hidden = !installingLosesKey();
}

function prepareInstalling() {
  const takeBack = putKeyInAddress();
  setText(
    "install-note",
    "The address has the key while these settings are open. Choose Share, then Add to Home Screen.",
  );
  takeKeyBack = () => {
    takeBack();
    setText("install-note", "");
  };
}

view.onPress("forget-key", () => {
  forgetKeys();
  onKeysChanged();
});
void showRecent();
const obstacle = missingSupport();
if (obstacle) {
  view.onEnd(obstacle);
} else {
  view.onPress("call", toggleCall);
  view.onPress("mute", () =>
    call?.hasMicrophone ? call.toggleMute() : call?.useMicrophone(settings.values.microphone),
  );
  view.onPress("pause", () => call?.togglePause());
  view.onPress("interrupt", () => call?.interrupt());
  view.onPress("camera", () =>
    camera.filming ? camera.close() : camera.open("user", settings.values.camera),
  );
  view.onPress("flip", () => camera.flip());
  view.onPress("screen", () => (camera.source === "screen" ? camera.close() : camera.open("screen")));
  view.onPress("continue", () => shownWhole && startCall(shownWhole));
  view.onPress("save-audio", () => recentList.save(shown, "audio"));
  view.onPress("save-transcript", () => recentList.save(shown, "text"));
  view.onPress("install", prepareInstalling);
  view.onSubmit("message", sendText);
  view.onSubmit("key", useKey);
  element("settings").addEventListener("close", () => takeKeyBack());
  watch("key", onKeysChanged);
  watch("settings", () => call?.configure());
  addEventListener("hashchange", readAddress);
  // A page kept for the back button must not hold on to its devices or its place on the server.
  addEventListener("pagehide", () => {
    call?.end();
    camera.close();
    recent.leave();
    takeKeyBack();
  });
  offerInstalling();
  readAddress();
}
