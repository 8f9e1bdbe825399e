import { presetsFor } from "./presets.js";
import { forget, recall, remember } from "./storage.js";

/** @import { Engine } from "./client/index.js" */

export const MAX_PROMPT_CHARACTERS = 65_536; // the server's limit

const DEFAULTS = {
  /** One of the server's, in place of the preset, the prompt and the voice. */
  agent: "",
  preset: "default",
  /** The user's own, in place of the preset's. */
  prompt: /** @type {string | null} */ (null),
  /** The user's own, while the preset's is used. */
  spare_prompt: "",
  voice: "default",
  half_duplex: false,
  barge_in: true,
  barge_in_sensitivity: "normal",
  /** The call's `eagerness`, or "timer" for `end_of_turn_ms`. */
  turn_end: "medium",
  end_of_turn_ms: 600,
  listen_prob_scale: 1,
  microphone: "",
  loudspeaker: "",
  camera: "",
  webrtc: false,
};

/** @typedef {typeof DEFAULTS} Values */

/** @param {unknown} value */
const isText = (value) => typeof value === "string";
/** @type {(low: number, high: number) => (value: unknown) => boolean} */
const within = (low, high) => (value) => typeof value === "number" && value >= low && value <= high;

/** @type {Record<keyof Values, (value: any) => boolean>} */
const CHECKS = {
  agent: isText,
  preset: isText,
  prompt: isText,
  spare_prompt: isText,
  voice: isText,
  half_duplex: (value) => typeof value === "boolean",
  barge_in: (value) => typeof value === "boolean",
  barge_in_sensitivity: (value) => ["low", "normal", "high"].includes(value),
  turn_end: (value) => ["low", "medium", "high", "timer"].includes(value),
  end_of_turn_ms: (value) => Number.isInteger(value) && within(200, 5000)(value),
  listen_prob_scale: within(0.1, 10),
  microphone: isText,
  loudspeaker: isText,
  camera: isText,
  webrtc: (value) => typeof value === "boolean",
};

/** @type {Map<string | undefined, "end_of_turn_ms" | "listen_prob_scale">} */
const TURN_SETTINGS = new Map([
  ["cascade", "end_of_turn_ms"],
  ["minicpmo", "listen_prob_scale"],
]);

/** The user's choices. One origin may serve another engine tomorrow, so they are fitted to it only when used. */
export class Settings {
  /** @type {Partial<Values>} changes that the browser would not store */
  #unsaved = {};
  #onChange;
  linkedAgent = new URLSearchParams(globalThis.location?.search).get("agent");

  /** @param {(stored: boolean) => void} [onChange] by this tab */
  constructor(onChange) {
    this.#onChange = onChange;
  }

  /** @returns {Readonly<Values>} read anew each time, since another tab may have changed them */
  get values() {
    const stored = recall("settings");
    const valid = Object.entries(CHECKS).filter(([name, check]) => check(stored[name]));
    const choseSilence =
      CHECKS.end_of_turn_ms(stored.end_of_turn_ms) && stored.end_of_turn_ms !== DEFAULTS.end_of_turn_ms;
    return {
      ...DEFAULTS,
      ...(choseSilence && { turn_end: "timer" }),
      ...Object.fromEntries(valid.map(([name]) => [name, stored[name]])),
      ...this.#unsaved,
    };
  }

  /** @param {Partial<Values>} changes */
  change(changes) {
    const unsaved = { ...this.#unsaved, ...changes };
    const stored = remember("settings", { ...recall("settings"), ...unsaved });
    this.#unsaved = stored ? {} : unsaved;
    this.#onChange?.(stored);
  }

  reset() {
    this.#unsaved = {};
    this.linkedAgent = null;
    forget("settings");
    this.#onChange?.(true);
  }

  /** Changes between the user's own prompt and the preset's, and loses neither. */
  swapPrompt() {
    const { prompt, spare_prompt: spare } = this.values;
    this.change(
      prompt === null ? { prompt: spare, spare_prompt: "" } : { prompt: null, spare_prompt: prompt },
    );
  }

  /** A link's agent holds for its tab, until another is picked there. */
  get agent() {
    return this.linkedAgent ?? this.values.agent;
  }

  /** @param {Engine} engine */
  preset(engine) {
    const presets = presetsFor(engine);
    return presets.find(({ id }) => id === this.values.preset) ?? presets[0];
  }

  /** @param {Engine} engine */
  halfDuplex(engine) {
    return Boolean(engine.half_duplex) && this.values.half_duplex;
  }

  /** @param {Engine} engine */
  turnSetting(engine) {
    return this.halfDuplex(engine) ? "end_of_turn_ms" : TURN_SETTINGS.get(engine.name);
  }

  /** @param {Engine} engine */
  prompt(engine) {
    return this.values.prompt ?? this.preset(engine).prompt;
  }

  /**
   * @param {Engine} engine
   * @returns {import("./client/index.js").Options} with only what differs from the defaults, which stay the server's
   */
  optionsFor(engine) {
    /** @type {Record<string, unknown>} */
    const settings = {};
    const { values } = this;
    const turn = this.turnSetting(engine);
    for (const name of /** @type {const} */ (["barge_in", "barge_in_sensitivity", turn])) {
      if (name && name !== "end_of_turn_ms" && values[name] !== DEFAULTS[name]) settings[name] = values[name];
    }
    if (turn === "end_of_turn_ms" && values.turn_end !== DEFAULTS.turn_end) {
      if (values.turn_end === "timer") settings.end_of_turn_ms = values.end_of_turn_ms;
      else settings.eagerness = values.turn_end;
    }
    const halfDuplex = this.halfDuplex(engine) || undefined;
    const transport = this.values.webrtc && { transport: /** @type {const} */ ("webrtc") };
    const common = { settings, halfDuplex, transcripts: engine.transcripts, ...transport };
    if (this.agent) return { agent: this.agent, ...common };
    const { language } = this.preset(engine);
    if (language) settings.language = language;
    return { prompt: this.prompt(engine).trim() || undefined, ...common };
  }
}
