import { listDevices } from "../media.js";
import { presetsFor } from "../presets.js";
import { MAX_PROMPT_CHARACTERS } from "../settings.js";
import { watch } from "../storage.js";
import { control, element, setChoices, setText } from "./dom.js";
import { explainLength } from "./explain.js";
import { VoicePicker } from "./voice-picker.js";

/** @import { Engine } from "../client/index.js" */
/** @typedef {"microphone" | "loudspeaker" | "camera"} Device */

/** @type {[Device, MediaDeviceKind][]} */
const DEVICES = [
  ["microphone", "audioinput"],
  ["loudspeaker", "audiooutput"],
  ["camera", "videoinput"],
];

/** @type {["end_of_turn_ms" | "listen_prob_scale", (value: number) => string][]} */
const SLIDERS = [
  ["end_of_turn_ms", (ms) => `${(ms / 1000).toFixed(1)} s`],
  ["listen_prob_scale", (scale) => `${scale.toFixed(1)} ×`],
];

/** The dialog of settings. Each change is stored as it is made. */
export class SettingsForm {
  #settings;
  #voicePicker;
  /** @type {Engine} */
  #engine = {};
  /** @type {string[]} the server's, as far as the page may list them */
  agents = [];

  /**
   * @param {import("../settings.js").Settings} settings
   * @param {import("../voices.js").Voices} voices
   * @param {(device: Device, id: string) => void} onDevice
   */
  constructor(settings, voices, onDevice) {
    this.#settings = settings;
    this.#voicePicker = new VoicePicker(settings, voices);
    element("show-settings").addEventListener("click", () => this.show());
    element("settings").addEventListener("close", () => this.#voicePicker.stop());
    for (const name of ["settings", "voice"]) watch(name, () => this.show());
    navigator.mediaDevices?.addEventListener("devicechange", () => this.#showDevices());

    element("agent").addEventListener("input", () => {
      settings.linkedAgent = null;
      settings.change({ agent: control("agent").value });
      this.show();
    });
    this.#bind("preset", ({ value }) => ({ preset: value, prompt: settings.values.prompt || null }));
    element("swap-prompt").addEventListener("click", () => {
      settings.swapPrompt();
      this.#showValues();
    });
    this.#bind("prompt", ({ value }) => ({ prompt: value }));
    this.#bind("half_duplex", ({ checked }) => ({ half_duplex: checked }));
    this.#bind("barge_in", ({ checked }) => ({ barge_in: checked }));
    this.#bind("webrtc", ({ checked }) => ({ webrtc: checked }));
    this.#bind("barge_in_sensitivity", ({ value }) => ({ barge_in_sensitivity: value }));
    this.#bind("turn_end", ({ value }) => ({ turn_end: value }));
    for (const [name] of SLIDERS) this.#bind(name, ({ valueAsNumber }) => ({ [name]: valueAsNumber }));
    for (const [device] of DEVICES) {
      this.#bind(`${device}-device`, ({ value }) => {
        onDevice(device, value);
        return { [device]: value };
      });
    }
    element("reset").addEventListener("click", () => {
      for (const [device] of DEVICES) if (settings.values[device]) onDevice(device, "");
      this.#voicePicker.forget();
      settings.reset();
      this.show();
    });
  }

  /** @param {Engine} engine only what it can use is shown */
  offer(engine) {
    this.#engine = engine;
    this.show();
  }

  /**
   * @param {string} id
   * @param {(input: HTMLInputElement) => Partial<import("../settings.js").Values>} read
   */
  #bind(id, read) {
    element(id).addEventListener("input", () => {
      this.#settings.change(read(control(id)));
      this.#showValues();
    });
  }

  show() {
    const engine = this.#engine;
    /** @type {[string, string][]} */
    const presets = presetsFor(engine).map(({ id, name }) => [id, name]);
    setChoices("preset", presets, this.#settings.preset(engine).id);
    const { agent } = this.#settings;
    /** @type {[string, string][]} */
    const agents = [...new Set([...this.agents, agent])].filter(Boolean).map((name) => [name, name]);
    setChoices("agent", [["", "None"], ...agents], agent);
    element("agent-field").hidden = !agents.length;
    element("prompt-fields").hidden = Boolean(agent);
    element("voice-fields").hidden = !engine.voice_cloning || Boolean(agent);
    element("half_duplex-field").hidden = !engine.half_duplex;
    element("loudspeaker-field").hidden = !(globalThis.AudioContext && "setSinkId" in AudioContext.prototype);
    element("camera-field").hidden = !engine.vision;
    this.#voicePicker.show();
    this.#showValues();
    void this.#showDevices();
  }

  #showValues() {
    const { values } = this.#settings;
    const prompt = this.#settings.prompt(this.#engine);
    // Writing even the same text would break off the composition of a Chinese character.
    if (control("prompt").value !== prompt) control("prompt").value = prompt;
    this.#showPromptNote(prompt);
    control("half_duplex").checked = values.half_duplex;
    control("webrtc").checked = values.webrtc;
    control("barge_in").checked = values.barge_in;
    control("barge_in_sensitivity").value = values.barge_in_sensitivity;
    control("barge_in_sensitivity").disabled = !values.barge_in;
    const turn = this.#settings.turnSetting(this.#engine);
    element("turn_end-field").hidden = turn !== "end_of_turn_ms";
    control("turn_end").value = values.turn_end;
    for (const [name, describe] of SLIDERS) {
      element(`${name}-field`).hidden =
        name !== turn || (name === "end_of_turn_ms" && values.turn_end !== "timer");
      control(name).valueAsNumber = values[name];
      control(name).ariaValueText = describe(values[name]);
      setText(`${name}-value`, describe(values[name]));
    }
  }

  /** @param {string} prompt */
  #showPromptNote(prompt) {
    const { prompt: own, spare_prompt: spare } = this.#settings.values;
    const length = [...prompt].length;
    const tooLong = length > MAX_PROMPT_CHARACTERS;
    const usual = own ? "Your own prompt is used in place of the preset's." : "";
    setText("prompt-note", tooLong ? explainLength("prompt", length, MAX_PROMPT_CHARACTERS) : usual);
    element("prompt-note").classList.toggle("refusal", tooLong);
    element("swap-prompt").hidden = !(own === null ? spare : own);
    setText("swap-prompt", own === null ? "Use my own prompt" : "Use the preset's prompt");
  }

  async #showDevices() {
    for (const [device, kind] of DEVICES) {
      /** @type {[string, string][]} */
      const found = (await listDevices(kind)).map(({ deviceId, label }, i) => [
        deviceId,
        label || `Number ${i + 1}`,
      ]);
      setChoices(`${device}-device`, [["", "The system's default"], ...found], this.#settings.values[device]);
      if (device === "microphone") element("devices-note").hidden = found.length > 0;
    }
  }
}
