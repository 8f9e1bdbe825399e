// All that is public, and so must stay compatible. It touches neither the DOM nor audio devices.

export { RealtimeClient } from "./client.js";
export { INPUT_RATE, OUTPUT_RATE } from "./rates.js";

/** @typedef {{role: "system" | "user" | "assistant", content: string}} HistoryMessage */

/**
 * @typedef {object} Options
 * @property {string} [key] or a token, for a server that has keys
 * @property {string} [agent] one of the server's, which brings its own prompt, voice and tools
 * @property {string} [prompt] replaces the engine's own
 * @property {string | Float32Array} [voice] the name of one of the server's, or a clip to speak like at `INPUT_RATE`
 * @property {{name: string, description?: string, parameters?: object}[]} [tools] that the assistant may call
 * @property {HistoryMessage[]} [history] an earlier conversation to start from
 * @property {Record<string, unknown>} [settings] by the protocol's names
 * @property {boolean} [video] picks the engine's prompt for a call with pictures
 * @property {boolean} [halfDuplex] takes turns, with an engine that has that mode
 * @property {boolean} [transcripts] asks for the caller's words; true by default with `history`
 * @property {boolean} [lead] asks for `lead` events, which the player must then follow
 * @property {boolean} [opus] false keeps to PCM16 even where WebCodecs has Opus
 * @property {"websocket" | "webrtc"} [transport] WebRTC falls back to the WebSocket if it does not connect
 * @property {MediaStreamTrack} [microphone] what WebRTC sends, in place of `sendAudio`'s samples
 * @property {typeof WebSocket} [WebSocket] for a runtime that has none
 */

/**
 * @typedef {object} Engine as the server describes it
 * @property {string} [name]
 * @property {boolean} [vision]
 * @property {boolean} [speech]
 * @property {boolean} [voice_cloning]
 * @property {boolean} [transcripts]
 * @property {boolean} [half_duplex] it has that as a second mode
 * @property {boolean} [tools]
 * @property {string[]} [languages]
 * @property {number} [playback_buffer_ms] how long to hold a reply's first sound, until a `lead` event
 * @property {boolean} [scripted] the weights are random, and a script decides when to speak
 * @property {{window_tokens?: number}} [details]
 */

/**
 * @typedef {object} Extensions what the server granted
 * @property {{input: string, output: string}} [audio]
 * @property {boolean} [playback]
 * @property {boolean} [transcripts]
 * @property {boolean} [lead]
 * @property {boolean} [pause]
 * @property {boolean} [resume]
 */

/**
 * @typedef {{type: "queued", position: number}
 *   | {type: "ready", engine: Engine, extensions: Extensions, recording: boolean,
 *       transport: "websocket" | "webrtc", fallback?: string}
 *   | {type: "track", track: MediaStreamTrack}
 *   | {type: "lead", reply: number, ms: number}
 *   | {type: "buffered", reply: number, ms: number}
 *   | {type: "played", reply: number, ms: number, playing: boolean}
 *   | {type: "transcript", item: string, text: string, before?: {reply?: number, text?: number}}
 *   | {type: "text" | "truncated", reply: number, text: string, before?: {text: number}}
 *   | {type: "tool_call", id: string, name: string, arguments: string}
 *   | {type: "audio", reply: number, samples: Float32Array}
 *   | {type: "reply_end", reply: number, incomplete: boolean}
 *   | {type: "duck" | "unduck" | "flush", reply: number}
 *   | {type: "metrics", unit: number | null, metrics: Record<string, number>}
 *   | {type: "admitted" | "paused" | "unpaused" | "reconnecting" | "resumed"}
 *   | {type: "warning", code: string, message: string}
 *   | {type: "failure", code: string, message: string, retry_after_s?: number}} ClientEvent
 */
