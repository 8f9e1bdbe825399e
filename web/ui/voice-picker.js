import { AudioDevices, missingSupport } from "../audio/devices.js";
import { Recording } from "../audio/recording.js";
import { decodeClip, MAX_CLIP_SAMPLES, prepareClip } from "../audio/voice-clip.js";
import { CallError } from "../call-error.js";
import { INPUT_RATE } from "../client/index.js";
import { control, element, setChoices, setText } from "./dom.js";
import { explainFailure } from "./explain.js";

const INVITATION = "Record or upload up to 10 seconds of a voice that you may use.";

/** Picks, records or uploads the voice that the assistant speaks in. */
export class VoicePicker {
  #settings;
  #voices;
  #sample = new Audio();
  /** @type {(() => void) | null} */
  #finishRecording = null;

  /**
   * @param {import("../settings.js").Settings} settings
   * @param {import("../voices.js").Voices} voices
   */
  constructor(settings, voices) {
    this.#settings = settings;
    this.#voices = voices;
    const picker = control("voice-file");
    element("voice").addEventListener("input", () => {
      this.stop();
      settings.change({ voice: control("voice").value });
      this.#showButtons();
    });
    element("voice-listen").addEventListener("click", () => this.#attempt(() => this.#listen()));
    element("voice-record").addEventListener("click", () => {
      if (this.#finishRecording) this.stop();
      else void this.#attempt(async () => this.#adopt(await this.#record()));
    });
    element("voice-upload").addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => {
      const file = picker.files?.[0];
      picker.value = ""; // or the same file could not be picked twice
      if (file) void this.#attempt(async () => this.#adopt(await decodeClip(file)));
    });
    note(INVITATION);
  }

  show() {
    setChoices("voice", this.#voices.choices, this.#settings.values.voice);
    this.#showButtons();
  }

  stop() {
    this.#sample.pause();
    this.#finishRecording?.();
  }

  forget() {
    this.stop();
    this.#voices.setOwn(undefined);
    note(INVITATION);
  }

  #showButtons() {
    // The assistant would hear the sample, and answer it.
    const inCall = document.body.classList.contains("in-call");
    const recording = this.#finishRecording !== null;
    control("voice-listen").disabled = inCall || recording || !this.#voices.hasClip(control("voice").value);
    control("voice-record").disabled = inCall || missingSupport() !== null;
    setText("voice-record", recording ? "Stop" : "Record");
  }

  /** @param {() => Promise<void>} action */
  async #attempt(action) {
    try {
      await action();
    } catch (error) {
      if (error instanceof CallError) note(`${explainFailure(error).title}.`, true);
      else note(error instanceof Error ? error.message : String(error), true);
    }
    this.show();
  }

  async #listen() {
    const samples = await this.#voices.clip(this.#settings.values.voice);
    if (!samples) return;
    const clip = new Recording(1);
    clip.add(samples);
    URL.revokeObjectURL(this.#sample.src);
    this.#sample.src = URL.createObjectURL(clip.toWav());
    await this.#sample.play();
  }

  /** @returns {Promise<Float32Array>} once it is stopped or full */
  #record() {
    this.#sample.pause();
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
        onFailure: finish,
      });
      this.#finishRecording = finish;
      this.#showButtons();
      note("Opening the microphone.");
      devices.open(this.#settings.values.microphone).catch(finish);
    });
  }

  /** @param {Float32Array} sound */
  #adopt(sound) {
    const { samples, cut } = prepareClip(sound);
    const stored = this.#voices.setOwn(samples);
    this.#settings.change({ voice: "own" });
    const length = `Your clip is ${(samples.length / INPUT_RATE).toFixed(1)} seconds long.`;
    const lasting = stored ? "" : " The browser has no room for it, so it lasts until you leave this page.";
    note(`${cut ? "Your clip was cut to its first 10 seconds." : length}${lasting}`);
  }
}

/** @param {string} text */
function note(text, refusal = false) {
  setText("voice-note", text);
  element("voice-note").classList.toggle("refusal", refusal);
}
