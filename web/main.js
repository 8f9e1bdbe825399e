import { missingSupport } from "./audio/devices.js";
import { MAX_RECORDING_MINUTES } from "./audio/recording.js";
import { Call } from "./call.js";
import { CallError } from "./call-error.js";
import { Camera } from "./camera.js";
import { offerInstalling } from "./install.js";
import { checkReady, keyIn } from "./server.js";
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

function toggleCall() {
  if (call?.active) return call.end();
  view.showFailure();
  shownCall = latestWithSound();
  call = new Call(view, camera);
  void call.start(settings.values, async (engine) => {
    form.offer(engine);
    const voice = engine.voice_cloning ? await voices.clip(settings.values.voice) : undefined;
    return { ...settings.optionsFor(engine), voice };
  });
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

/** @param {string} link an installed page has no address bar to put it in */
function useLink(link) {
  const key = keyIn(link);
  if (!key) {
    view.onWarning("That is not the whole link. It ends in #key= and a row of letters.");
    return false;
  }
  history.replaceState(null, "", `#key=${key}`);
  view.onWarning("");
  toggleCall();
  return true;
}

function saveAudio() {
  const recording = latestWithSound()?.recording;
  if (!recording) return;
  download("duplex-call.wav", recording.toWav());
  if (recording.cut) view.onWarning(`The file has the last ${MAX_RECORDING_MINUTES} minutes of the call.`);
}

/** Shows what the engine can do. People open the page while a first start is still downloading its models. */
async function awaitEngine() {
  try {
    const engine = await checkReady();
    view.offer(engine);
    form.offer(engine);
    if (call) return;
    view.showState("idle");
    view.showFailure();
  } catch (error) {
    if (call) return;
    const failure = CallError.from(error);
    view.showState(failure.code === "not_ready" ? "loading" : "failed");
    view.showFailure(failure.code === "not_ready" ? undefined : failure);
    setTimeout(awaitEngine, RETRY_MS);
  }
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
  view.onSubmit("link", useLink);
  // A page kept for the back button must not hold on to its devices or its place on the server.
  addEventListener("pagehide", () => {
    call?.end();
    camera.close();
  });
  offerInstalling();
  void awaitEngine();
}
