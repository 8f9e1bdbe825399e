import { AudioDevices, missingSupport } from "../audio/devices.js";
import { decodeClip, MAX_CLIP_SAMPLES, prepareClip } from "../audio/voice-clip.js";
import { interleave, toWav } from "../audio/wav.js";
import { CallError } from "../call-error.js";
import { INPUT_RATE } from "../client/index.js";
import { control, element, setChoices, setText } from "./dom.js";
import { explainFailure } from "./explain.js";

const GONE = "This voice is no longer available, so calls use the server's own. Pick another.";
const INVITATION = "Record or upload up to 10 seconds of a voice that you may use.";

/** Picks, records or uploads the voice that the assistant speaks in. */
export class VoicePicker {
  #settings;
  #voices;
  #sample = new Audio();
  /** @type {(() => void) | null} */
  #finishRecording = null;
  /** Aborted by the user's next choice, which wins over a recording or a file that is still on its way. */
  #choice = new AbortController();

  /**
   * @param {import("../settings.js").Settings} settings
   * @param {import("../voices.js").Voices} voices
   */
  constructor(settings, voices) {
    this.#settings = settings;
    this.#voices = voices;
    const picker = control("voice-file");
    element("voice").addEventListener("input", () => {
      this.#choose();
      settings.change({ voice: control("voice").value });
      this.show();
    });
    element("voice-listen").addEventListener("click", () => this.#attempt((signal) => this.#listen(signal)));
    element("voice-record").addEventListener("click", () => {
      if (this.#finishRecording) this.stop();
      else void this.#attempt(async (signal) => this.#adopt(await this.#record(), signal));
    });
    element("voice-upload").addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => {
      const file = picker.files?.[0];
      picker.value = ""; // or the same file could not be picked twice
      if (file) void this.#attempt(async (signal) => this.#adopt(await decodeClip(file), signal));
    });
    note(INVITATION);
  }

  show() {
    const { voice } = this.#settings.values;
    setChoices("voice", this.#voices.choices(voice), voice);
    setText("voice-gone", this.#voices.isGone(voice) ? GONE : "");
    this.#showButtons();
  }

  stop() {
    this.#sample.pause();
    this.#finishRecording?.();
  }

  forget() {
    this.#choose();
    this.#voices.setOwn(undefined);
    URL.revokeObjectURL(this.#sample.src);
  }

  #choose() {
    this.#choice.abort();
    this.#choice = new AbortController();
    this.stop();
    note(INVITATION);
    return this.#choice.signal;
  }

  #showButtons() {
    // The assistant would hear the sample, and answer it.
    const inCall = document.body.classList.contains("in-call");
    const recording = this.#finishRecording !== null;
    control("voice-listen").disabled = inCall || recording || !this.#voices.hasClip(control("voice").value);
    control("voice-record").disabled = inCall || missingSupport() !== null;
    setText("voice-record", recording ? "Stop" : "Record");
  }

  /** @param {(signal: AbortSignal) => Promise<void>} action */
  async #attempt(action) {
    const signal = this.#choose();
    try {
      await action(signal);
    } catch (error) {
      if (!signal.aborted) note(explain(error), true);
    }
    this.show();
  }

  /** @param {AbortSignal} signal */
  async #listen(signal) {
    const samples = await this.#voices.clip(this.#settings.values.voice);
    if (!samples || signal.aborted) return;
    URL.revokeObjectURL(this.#sample.src);
    this.#sample.src = URL.createObjectURL(toWav([interleave(samples)], 1));
    await this.#sample.play();
  }

  /** @returns {Promise<Float32Array>} once it is stopped or full */
  #record() {
    const samples = new Float32Array(MAX_CLIP_SAMPLES);
    let filled = 0;
    return new Promise((resolve, reject) => {
      /** @param {unknown} [error] */
      const finish = (error) => {
        devices.close();
        if (this.#finishRecording === finish) this.#finishRecording = null;
        if (error) reject(error);
        else resolve(samples.subarray(0, filled));
      };
      const devices = new AudioDevices({
        onCapture(chunk) {
          if (filled === 0 && !chunk.some(Boolean)) return; // the browser is still asking for permission
          samples.set(chunk.subarray(0, samples.length - filled), filled);
          filled += chunk.length;
          note(`Recording. Speak as you usually do: ${Math.floor(filled / INPUT_RATE)} of 10 seconds.`);
          if (filled >= samples.length) finish();
        },
        onMicrophoneLost: finish,
        onFailure: finish,
      });
      this.#finishRecording = finish;
      this.#showButtons();
      note("Opening the microphone.");
      const open = async () => {
        await devices.open();
        await devices.useMicrophone(this.#settings.values.microphone);
        if (!(await devices.start())) throw new CallError("no_sound_device");
      };
      open().catch(finish);
    });
  }

  /**
   * @param {Float32Array} sound
   * @param {AbortSignal} signal
   */
  #adopt(sound, signal) {
    if (signal.aborted) return;
    const { samples, cut } = prepareClip(sound);
    const stored = this.#voices.setOwn(samples);
    this.#settings.change({ voice: "own" });
    const length = `Your clip is ${(samples.length / INPUT_RATE).toFixed(1)} seconds long.`;
    const lasting = stored ? "" : " The browser has no room for it, so it lasts until you leave this page.";
    note(`${cut ? "Your clip was cut to its first 10 seconds." : length}${lasting}`);
  }
}

/** @param {unknown} error */
function explain(error) {
  if (error instanceof RangeError) return error.message;
  if (!(error instanceof CallError)) return "The browser could not play or record the clip.";
  const { title, advice } = explainFailure(error);
  return `${title}. ${advice}`;
}

/** @param {string} text */
function note(text, refusal = false) {
  setText("voice-note", text);
  element("voice-note").classList.toggle("refusal", refusal);
}
