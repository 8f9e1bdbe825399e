import { element, setText } from "./dom.js";

/** @import { ClientEvent, Engine } from "../client/index.js" */

const CHART_UNITS = 60;
const CHART_HEIGHT = 20;
const CHART_MIN_MS = 100;

const STAGES = Object.entries({
  queue_ms: "Queue",
  audio_ms: "Audio encoder",
  vision_ms: "Vision encoder",
  prefill_ms: "Prefill",
  decode_ms: "Decode",
  tts_ms: "Speech codes",
  token2wav_ms: "Waveform",
  recognition_ms: "Recognition",
  chat_ms: "First clause",
  synthesis_ms: "Synthesis",
  after_turn_ms: "Wait after your turn",
});

const ENGINES = new Map([
  ["cascade", "CPU engine"],
  ["minicpmo", "MiniCPM-o"],
]);

/** The drawer of a call's figures. */
export class Details {
  #drawer = element("details");
  #contextMeter = /** @type {HTMLMeterElement} */ (element("context-meter"));
  #windowTokens = 0;
  /** @type {number[]} */
  #lagsMs = [];
  /** @type {Record<string, number>} the latest time of each stage that has run */
  #stagesMs = {};

  constructor() {
    element("show-details").addEventListener("click", () => this.#setOpen(Boolean(this.#drawer.hidden)));
    addEventListener("keydown", ({ key }) => {
      if (key !== "Escape" || this.#drawer.hidden || document.querySelector("dialog[open]")) return;
      this.#setOpen(false);
      element("show-details").focus();
    });
  }

  /** @param {boolean} open */
  #setOpen(open) {
    document.body.classList.toggle("detailed", open);
    this.#drawer.hidden = !open;
    element("show-details").ariaExpanded = String(open);
  }

  /** @param {Engine} engine */
  showEngine({ name = "", details }) {
    setText("engine", ENGINES.get(name) ?? name);
    this.#windowTokens = details?.window_tokens ?? 0;
  }

  /** @param {Extract<ClientEvent, {type: "ready"}>} ready */
  begin({ extensions: { audio }, transport, fallback }) {
    if (!element("transcript").offsetParent) this.#setOpen(false); // on a phone it hides the conversation
    this.#lagsMs = [];
    this.#stagesMs = {};
    this.showMetrics(null, {});
    setText("context", "");
    this.#contextMeter.value = 0;
    const overWebRtc = transport === "webrtc";
    setText("transport", overWebRtc ? "WebRTC" : fallback ? "WebSocket (fallback)" : "WebSocket");
    for (const id of ["buffer-row", "gaps-row"]) element(id).hidden = overWebRtc; // the server is the player
    const [up, down] = [audio?.input, audio?.output].map((codec) => {
      return overWebRtc || codec === "opus" ? "Opus" : codec === "pcm16" ? "PCM16" : "Float32";
    });
    setText("codec", up === down ? `${up} both ways` : `${up} up, ${down} down`);
  }

  /**
   * @param {number | null} unit the CPU engine's replies belong to none, and tell only their stages
   * @param {Record<string, number>} metrics
   */
  showMetrics(unit, metrics) {
    for (const [name] of STAGES) if (metrics[name] > 0) this.#stagesMs[name] = metrics[name];
    const ran = STAGES.filter(([name]) => name in this.#stagesMs);
    element("stages").replaceChildren(...ran.map(([name, label]) => row(label, inMs(this.#stagesMs[name]))));
    if (unit !== null) {
      this.#lagsMs = [...this.#lagsMs, metrics.wall_clock_ms ?? 0].slice(-CHART_UNITS);
      this.#showContext(metrics.kv_cache_length ?? 0);
    }
    this.#showLag();
  }

  /** @param {import("../audio/playback-buffer.js").PlayerStatus} status */
  showPlayer({ queuedMs, leadMs, gaps }) {
    setText("buffer", `${inMs(queuedMs)}, lead ${inMs(leadMs)}`);
    setText("gaps", String(gaps));
  }

  /** @param {boolean | undefined} granted */
  showEchoCancellation(granted) {
    setText("echo", granted === undefined ? "Not reported" : granted ? "Granted" : "Not granted");
  }

  #showLag() {
    const lags = this.#lagsMs;
    const most = Math.max(...lags);
    setText("lag", lags.length ? `${inMs(lags[lags.length - 1])}, peak ${inMs(most)}` : "");
    const scale = (CHART_HEIGHT - 4) / Math.max(most, CHART_MIN_MS);
    const points = lags.map((ms, i) => `${CHART_UNITS - lags.length + i},${CHART_HEIGHT - 2 - ms * scale}`);
    element("lag-chart").firstElementChild?.setAttribute("points", points.join(" "));
  }

  /** @param {number} tokens */
  #showContext(tokens) {
    const limit = this.#windowTokens;
    setText(
      "context",
      `${tokens.toLocaleString("en")}${limit ? ` of ${limit.toLocaleString("en")}` : ""} tokens`,
    );
    this.#contextMeter.value = limit ? tokens / limit : 0;
  }
}

/** @param {number} ms */
function inMs(ms) {
  return `${Math.round(ms)} ms`;
}

/**
 * @param {string} name
 * @param {string} value
 */
function row(name, value) {
  const pair = document.createElement("div");
  pair.appendChild(document.createElement("dt")).textContent = name;
  pair.appendChild(document.createElement("dd")).textContent = value;
  return pair;
}
