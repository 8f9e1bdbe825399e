import { missingSupport } from "./audio/devices.js";
import { MAX_RECORDING_MINUTES } from "./audio/recording.js";
import { Call } from "./call.js";
import { CallError } from "./call-error.js";
import { Camera } from "./camera.js";
import { offerInstalling } from "./install.js";
import { enterKey, forgetKeys, keysToTry } from "./keys.js";
import { checkReady, gainAccess, listVoices } from "./server.js";
import { Settings } from "./settings.js";
import { download } from "./ui/dom.js";
import { SettingsForm } from "./ui/settings-form.js";
import { View } from "./ui/view.js";
import { Voices } from "./voices.js";

const RETRY_MS = 2000;

const view = new View();
const camera = new Camera(view.preview, view);
const settings = new Settings();
const voices = new Voices();
const form = new SettingsForm(settings, voices, useDevice);
/** @type {Call | undefined} */
let call;
/** @type {Call | undefined} the one whose words are on the page, which a failed attempt does not replace */
let shownCall;
let retry = 0;

function toggleCall() {
  if (call?.active) return call.end();
  view.showFailure();
  shownCall = latestWithSound();
  call = new Call(view, camera);
  clearTimeout(retry);
  void call.start(settings.values, async () => {
    const { engine, tokens } = await meetServer();
    const voice = engine.voice_cloning ? await voices.forCall(settings.values.voice) : undefined;
    return { options: { ...settings.optionsFor(engine), voice }, tokens };
  });
}

/** Shows what the server can do. It is asked before each call, since it may have been started anew. */
async function meetServer() {
  const server = await checkReady();
  const { engine } = server;
  view.offer(engine);
  form.offer(engine);
  const access = await gainAccess(server);
  view.offerForgetting(keysToTry().length > 0);
  voices.stored = engine.voice_cloning ? await listVoices(access) : [];
  if (voices.stored.length) form.offer(engine);
  return { engine, tokens: access.tokens };
}

function latestWithSound() {
  return call?.recording.empty ? shownCall : call;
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
  if (taken) view.transcript.addTyped(text);
  return taken;
}

/** @param {string} text */
function useKey(text) {
  const taken = enterKey(text);
  view.onWarning(
    taken ? "" : "That is neither a key nor a whole link. A key has no spaces, and a link has #key= in it.",
  );
  if (taken) void awaitServer();
  return taken;
}

function forgetKey() {
  forgetKeys();
  view.offerForgetting(false);
  voices.stored = [];
  void awaitServer();
}

function saveAudio() {
  const recording = latestWithSound()?.recording;
  if (!recording) return;
  download("duplex-call.wav", recording.toWav());
  if (recording.cut) view.onWarning(`The file has the last ${MAX_RECORDING_MINUTES} minutes of the call.`);
}

/** People open the page while a first start is still downloading its models. */
async function awaitServer() {
  clearTimeout(retry);
  const latest = call;
  const failure = await meetServer().then(() => undefined, CallError.from);
  if (call !== latest || call?.active) return;
  view.showStandby(failure);
  if (!failure || !["not_ready", "unreachable"].includes(failure.code)) return;
  clearTimeout(retry);
  retry = setTimeout(awaitServer, RETRY_MS);
}

const obstacle = missingSupport();
if (obstacle) {
  view.onEnd(obstacle);
} else {
  view.onPress("call", toggleCall);
  view.onPress("mute", () => call?.toggleMute());
  view.onPress("pause", () => call?.togglePause());
  view.onPress("interrupt", () => call?.interrupt());
  view.onPress("camera", () =>
    camera.filming ? camera.close() : camera.open("user", settings.values.camera),
  );
  view.onPress("flip", () => camera.flip());
  view.onPress("screen", () => (camera.source === "screen" ? camera.close() : camera.open("screen")));
  view.onPress("save-audio", saveAudio);
  view.onPress("save-transcript", () => {
    download("duplex-call.txt", new Blob([view.transcript.toText()], { type: "text/plain;charset=utf-8" }));
  });
  view.onSubmit("message", sendText);
  view.onSubmit("key", useKey);
  view.onPress("forget-key", forgetKey);
  addEventListener("hashchange", awaitServer);
  // A page kept for the back button must not hold on to its devices or its place on the server.
  addEventListener("pagehide", () => {
    call?.end();
    camera.close();
  });
  offerInstalling();
  void awaitServer();
}
