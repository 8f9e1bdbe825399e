import { EventReader } from "./event-reader.js";
import { History } from "./history.js";
import { fitsSubprotocol, isKey, requestToken } from "./keys.js";
import { Link } from "./link.js";
import { bestFormats, OpusEncoder, PACKET_MS } from "./opus.js";
import { PeerLink } from "./peer-link.js";
import { INPUT_RATE } from "./rates.js";
import { IMAGE, OPUS, PCM16, toBase64, toPcm16 } from "./wire.js";

/** @import { ClientEvent, Extensions, Options } from "./index.js" */
/** @import { Message } from "./link.js" */

const MAX_BUFFERED_BYTES = { json: 256 * 1024, binary: 128 * 1024 }; // three seconds of PCM, or two with pictures
const FRAME_BUFFERED_BYTES = 32 * 1024; // on a slow line, pictures give way to sound
const MAX_STALL_SAMPLES = 15 * INPUT_RATE;
const DRAINED_BACKLOG = 0.5; // after a loss, so that speech does not arrive in scraps
const REPLY_MODULUS = 2 ** 16;

/** One call, which starts connecting at once. */
export class RealtimeClient {
  #onEvent;
  /** @type {Link | PeerLink} */
  #link;
  /** @type {string | undefined} why WebRTC was given up */
  #fallback;
  /** @type {Record<"audio" | "video", MediaStreamTrack | null>} */
  #tracks = { audio: null, video: null };
  #paused = false;
  /** @type {object | null} of `session.init`, until that is sent */
  #payload = {};
  #queued = false;
  #texts = 0;
  /** @type {number[]} the numbers of the messages with typed text that may not have arrived */
  #textSeqs = [];
  #history;
  #transcripts;
  #hasSpoken = false;
  /** @type {"connecting" | "live" | "closed"} */
  #state = "connecting";
  /** @type {Extensions} */
  #granted = {};
  /** @type {OpusEncoder | undefined} */
  #encoder;
  #reader = new EventReader((event) => this.#emit(event));
  #stalledSamples = 0;
  #played = { reply: 0, ms: 0 };

  /**
   * @param {string | URL} address of the server's page
   * @param {(event: ClientEvent) => void} onEvent
   * @param {Options} [options]
   */
  constructor(address, onEvent, options = {}) {
    const { key, agent, video, halfDuplex, WebSocket = globalThis.WebSocket } = options;
    if (!WebSocket) throw new TypeError("This runtime has no WebSocket. Pass one as an option.");
    if (key && !isKey(key)) throw new TypeError("A key has 1 to 200 ASCII letters, digits and signs.");
    const mode = halfDuplex ? "half_duplex" : video ? "video" : "audio";
    const url = new URL(`v1/realtime?mode=${mode}`, address);
    if (agent) url.searchParams.set("agent", agent);
    this.#onEvent = onEvent;
    this.#history = new History(options.history ?? []);
    this.#transcripts = options.transcripts ?? Boolean(options.history);
    this.#tracks.audio = options.microphone ?? null;
    /** @type {import("./link.js").LinkListener} */
    const listener = {
      onMessage: (message) => this.#receive(message),
      onUnreadable: () => this.#reader.warnUnreadable(),
      onConnection: (connected) => this.#noteConnection(connected),
      onLost: (code) => this.#fail(code),
    };
    const newSocket = () => new Link(url.href.replace(/^http/, "ws"), WebSocket, listener);
    const open = () =>
      this.#open(address, url, options).catch((error) => this.#fail("unreachable", String(error)));
    /** @param {string} reason */
    const onBlocked = (reason) => {
      this.#fallback = reason;
      this.#link = newSocket();
      void open();
    };
    this.#link =
      options.transport === "webrtc"
        ? new PeerLink({ ...listener, onBlocked, onTrack: (track) => this.#emit({ type: "track", track }) })
        : newSocket();
    this.configure(options);
    void open();
  }

  /** The conversation so far, for the next call's `history`. It can still be read after the call. */
  get history() {
    if (this.#hasSpoken && !this.#transcripts) {
      throw new Error(
        "The call has no transcripts, so its history would lack words. Start it with history: [].",
      );
    }
    return this.#history.messages;
  }

  /** How many of the texts that `sendText` took the server has confirmed. It does so each second. */
  get textsDelivered() {
    return this.#texts - this.#unconfirmed().length;
  }

  /**
   * Replaces these options while the call waits for a slot.
   *
   * @param {Pick<Options, "prompt" | "voice" | "settings">} options
   * @returns {boolean} false once it is too late
   */
  configure({ prompt, voice, settings }) {
    if (!this.#payload) return false;
    const clip = typeof voice === "string" ? voice : voice && { ref_audio_base64: toBase64(voice) };
    Object.assign(this.#payload, { system_prompt: prompt, voice: clip, config: settings });
    return true;
  }

  /**
   * Audio is dropped before the call is ready. While the connection is lost or slow, it is kept and sent late.
   * WebRTC sends the microphone's track instead.
   *
   * @param {Float32Array} samples at `INPUT_RATE`
   */
  sendAudio(samples) {
    const link = this.#link;
    if (this.#state !== "live" || !samples.length || link instanceof PeerLink) return;
    this.#hasSpoken ||= samples.some(Boolean);
    const full = link.audioBacklog >= (this.#stalledSamples ? DRAINED_BACKLOG : 1);
    if (full || this.#behind) return this.#stall(link, samples.length);
    this.#stalledSamples = 0;
    if (this.#encoder?.encode(samples)) return;
    const keeping = { audioMs: (1000 * samples.length) / INPUT_RATE };
    if (this.#granted.audio) link.sendFrame(PCM16, toPcm16(samples), keeping);
    else this.#append({ audio: toBase64(samples) }, keeping);
  }

  /** @param {Uint8Array} image a JPEG or PNG file, for the second that the next sound belongs to */
  sendImage(image) {
    const link = this.#link;
    if (this.#state !== "live" || link.bufferedBytes > FRAME_BUFFERED_BYTES) return;
    if (link instanceof Link && this.#granted.audio) link.sendFrame(IMAGE, image, { perishable: true });
    else if (link instanceof Link || !this.#tracks.video) this.#append({ video_frames: [toBase64(image)] });
  }

  /** @param {MediaStreamTrack | null} track that WebRTC sends, in place of `sendImage`'s pictures */
  setCamera(track) {
    if (track === this.#tracks.video) return;
    this.#tracks.video = track;
    this.#sendTrack("video");
  }

  /**
   * @param {string} text
   * @returns {boolean} whether it was taken, which it is not before the call is ready or when too much is waiting
   */
  sendText(text) {
    if (this.#state !== "live" || this.#behind) return false;
    const taken = this.#link.send({ type: "input.standalone", contents: [{ kind: "text", text }] });
    if (!taken) return false;
    this.#history.addText(text);
    this.#texts++;
    const confirms = this.#link.resumable || this.#link instanceof PeerLink;
    if (confirms) this.#textSeqs = [...this.#unconfirmed(), this.#link.progress.sent];
    return true;
  }

  /**
   * Asks for a reply now, such as a greeting. If none will come, a warning has the code `no_reply`.
   *
   * @param {string} [instructions] for this reply only
   * @returns {boolean} whether it was taken, which it is not before the call is ready
   */
  respond(instructions) {
    return this.#state === "live" && this.#link.send({ type: "response.create", instructions });
  }

  /**
   * @param {string} id of a `tool_call` event
   * @param {string} text
   * @returns {boolean} whether it was taken. A slow network does not refuse it, since the assistant is waiting
   */
  sendToolResult(id, text) {
    if (this.#state !== "live") return false;
    return this.#link.send({
      type: "input.tool_result",
      tool_call_id: id,
      contents: [{ kind: "text", text }],
    });
  }

  /**
   * @param {number} reply
   * @param {number} ms how much of its sound has left the loudspeaker
   */
  reportPlayed(reply, ms) {
    if (this.#link instanceof PeerLink) return; // the server is the player
    this.#played = { reply, ms: Math.max(0, Math.round(ms)) };
    this.#history.notePlayed(reply, ms);
    if (!this.#granted.playback) return;
    const ack = { type: "playback.ack", reply: reply % REPLY_MODULUS, played_ms: this.#played.ms };
    this.#link.send(ack, { perishable: true });
  }

  /** Stops the latest reply. Its `flush` event comes at once. */
  interrupt() {
    const reply = this.#reader.stoppableReply;
    if (this.#state !== "live" || !reply) return;
    if (this.#granted.playback) {
      const played = this.#played.reply === reply ? { played_ms: this.#played.ms } : {};
      this.#link.send({ type: "response.cancel", reply: reply % REPLY_MODULUS, ...played });
    } else {
      this.#append({ force_listen: true });
    }
    this.#reader.flush(reply);
  }

  pause() {
    if (this.#granted.pause) this.#link.send({ type: "session.pause" });
  }

  unpause() {
    if (this.#granted.pause) this.#link.send({ type: "session.unpause" });
  }

  /** Ends the call. No event follows. */
  close() {
    this.#link.send({ type: "session.close", reason: "user_stop" });
    this.#shut();
  }

  /**
   * @param {string | URL} address
   * @param {URL} url of the WebSocket's route
   * @param {Options} options
   */
  async #open(address, url, { key, tools, history, lead, opus = true }) {
    const formats = await bestFormats();
    const audio = opus ? { ...formats, frame_ms: PACKET_MS } : { input: "pcm16", output: "pcm16" };
    this.#payload = {
      ...this.#payload,
      tools,
      history,
      extensions: { audio, transcripts: this.#transcripts, playback: true, lead, pause: true, resume: true },
    };
    const link = this.#link;
    if (this.#state === "closed") return;
    if (link instanceof PeerLink) return link.open(new URL(`realtime/calls${url.search}`, url), key);
    const pass = !key || fitsSubprotocol(key) ? { token: key } : await requestToken(address, key);
    if ("code" in pass) return this.#fail(pass.code, pass.message);
    link.open(pass.token ? ["map.realtime", `bearer.${pass.token}`] : []);
  }

  /** @param {"audio" | "video"} kind is sent only while the server uses it */
  #sendTrack(kind) {
    if (this.#state !== "live" || !(this.#link instanceof PeerLink)) return;
    const track = kind === "video" && this.#paused ? null : this.#tracks[kind];
    this.#hasSpoken ||= kind === "audio" && track !== null;
    this.#link.sendTrack(kind, track).catch((error) => {
      this.#emit({
        type: "warning",
        code: "bad_track",
        message: `The ${kind} cannot be sent. ${error.message}`,
      });
    });
  }

  /** @param {boolean} connected */
  #noteConnection(connected) {
    if (this.#state !== "live") return;
    this.#emit({ type: connected ? "resumed" : "reconnecting" });
    if (!connected || this.#link.resumable) return;
    const message = "The connection is back. What either side said while it was lost was not heard.";
    this.#emit({ type: "warning", code: "audio_lost", message });
  }

  #unconfirmed() {
    return this.#textSeqs.filter((seq) => seq > this.#link.progress.acknowledged);
  }

  /** Only for a call that cannot be resumed, which keeps nothing. */
  get #behind() {
    if (this.#link.resumable) return false;
    return this.#link.bufferedBytes > MAX_BUFFERED_BYTES[this.#granted.audio ? "binary" : "json"];
  }

  /**
   * @param {Link} link
   * @param {number} samples that were dropped
   */
  #stall(link, samples) {
    if (this.#stalledSamples === 0) {
      const message = "The connection cannot keep up, so some of what you said was not sent.";
      if (link.resumable) link.send({ type: "input.lost" });
      this.#emit({ type: "warning", code: "slow_connection", message });
    }
    this.#stalledSamples += samples;
    // TCP can take minutes to notice a dead peer.
    if (this.#behind && this.#stalledSamples > MAX_STALL_SAMPLES) link.drop();
  }

  /**
   * @param {object} input
   * @param {import("./link.js").Keeping} [keeping]
   */
  #append(input, keeping = { perishable: true }) {
    this.#link.send({ type: "input.append", input }, keeping);
  }

  /** @param {Message} message */
  #receive(message) {
    const reader = this.#reader;
    switch (message.type) {
      case "session.queued":
      case "session.queue_update":
        this.#queued = true;
        return reader.pass({ type: "queued", position: message.position });
      case "session.queue_done":
        if (this.#payload) this.#link.send({ type: "session.init", payload: this.#payload });
        this.#payload = null;
        return this.#queued ? reader.pass({ type: "admitted" }) : undefined;
      case "session.created":
        return this.#begin(message);
      case "session.paused":
      case "session.unpaused":
        this.#paused = message.type === "session.paused";
        this.#sendTrack("video");
        return reader.pass({ type: this.#paused ? "paused" : "unpaused" });
      case "error":
        return this.#fail(
          message.error?.code ?? "session_failed",
          message.error?.message,
          message.error?.retry_after_s,
        );
      case "session.closed":
        return this.#fail(message.reason);
      default:
        return reader.read(message);
    }
  }

  /** @param {Message} created */
  #begin({ engine, extensions, recording }) {
    if (this.#state !== "connecting") return;
    this.#state = "live";
    this.#granted = extensions ?? {};
    this.#reader.decodesOpus = this.#granted.audio?.output === "opus";
    const link = this.#link;
    if (link instanceof Link && this.#granted.audio?.input === "opus") {
      this.#encoder = new OpusEncoder((packet) => link.sendFrame(OPUS, packet, { audioMs: PACKET_MS }));
    }
    this.#sendTrack("audio");
    this.#sendTrack("video");
    this.#emit({
      type: "ready",
      engine: engine ?? {},
      extensions: this.#granted,
      recording: recording === true,
      transport: link instanceof Link ? "websocket" : "webrtc",
      ...(this.#fallback && { fallback: this.#fallback }),
    });
  }

  /** @param {ClientEvent} event */
  #emit(event) {
    if (this.#state === "closed") return;
    this.#history.follow(event);
    this.#onEvent(event);
  }

  /**
   * @param {string} code
   * @param {string} [message] the server's own words
   * @param {unknown} [retryAfterS]
   */
  #fail(code, message = "", retryAfterS) {
    this.#reader.reset();
    if (this.#state === "closed") return;
    this.#shut();
    const hint = typeof retryAfterS === "number" ? { retry_after_s: retryAfterS } : {};
    this.#onEvent({ type: "failure", code, message, ...hint });
  }

  #shut() {
    this.#state = "closed";
    this.#link.close();
    this.#encoder?.close();
    this.#reader.reset();
  }
}
