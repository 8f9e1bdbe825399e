import { AudioDevices } from "./audio/devices.js";
import { EarlySpeech } from "./audio/early-speech.js";
import { Progress } from "./audio/progress.js";
import { CallError } from "./call-error.js";
import { Transcript } from "./calls/transcript.js";
import { INPUT_RATE, RealtimeClient } from "./client/index.js";
import { Expectation } from "./expectation.js";
import { stayAwake } from "./wake-lock.js";

/** @import { PlayerStatus } from "./audio/playback-buffer.js" */
/** @import { ClientEvent, Options } from "./client/index.js" */

const METER_FLOOR_DB = -60;
const QUEUE_SILENCE_MS = 10_000; // the server repeats a caller's place every 3 s
const CONNECTING_MS = 60_000; // with time to upload a voice on a slow line

/** @typedef {"permission" | "connecting" | "queued" | "live" | "reconnecting"} Phase */

/**
 * @typedef {object} CallStatus
 * @property {Exclude<Phase, "live"> | "listening" | "thinking" | "speaking" | "paused"} state
 * @property {boolean} muted
 * @property {boolean} paused
 * @property {boolean} overWebRtc
 * @property {number} queuePosition
 * @property {CallError} [microphoneProblem] which makes it a typed call
 */

/**
 * @typedef {object} CallListener
 * @property {(status: CallStatus) => void} onStatus
 * @property {(event: ClientEvent) => void} onEvent
 * @property {(turns: import("./calls/transcript.js").LiveTurn[]) => void} onTurns
 * @property {(caller: number, assistant: number) => void} onLevels from 0 to 1
 * @property {(status: PlayerStatus) => void} onPlayer
 * @property {(echoCancellation: boolean | undefined) => void} onMicrophone
 * @property {(message: string) => void} onWarning
 * @property {(error?: CallError) => void} onEnd the last event, sent once
 */

/**
 * @typedef {object} Start
 * @property {boolean} transcribed
 * @property {string} [fallback] why the call is on the WebSocket, and not on WebRTC
 * @property {boolean} unheard the caller spoke too early
 */

/**
 * @typedef {object} Plan
 * @property {string} [token]
 * @property {() => Promise<Options>} options as the settings are now
 * @property {(transcript: Transcript, start: Start, ending: AbortSignal) => import("./calls/recorder.js").Recorder} record
 */

/** Joins the audio devices and the camera to the server for one call. Construct it during a click. */
export class Call {
  transcript = new Transcript(() => {
    this.#listener.onTurns(this.transcript.live);
    void this.recorder?.save();
  });
  /** @type {import("./calls/recorder.js").Recorder | undefined} from when the call is ready */
  recorder;
  /** @type {Plan | undefined} */
  #plan;
  /** @type {Options} */
  #options = {};
  #configurations = 0;
  /** @type {(error?: CallError) => void} */
  #settle = () => {};
  /** @type {Promise<CallError | undefined>} */
  ended = new Promise((resolve) => {
    this.#settle = resolve;
  });
  #listener;
  #devices;
  #camera;
  /** @type {RealtimeClient | undefined} */
  #client;
  #progress = new Progress((reply, ms) => this.#client?.reportPlayed(reply, ms));
  #expectation = new Expectation(() => this.#report());
  #watchdog = 0;
  /** @type {CallError | undefined} */
  #microphoneProblem;
  #ending = new AbortController();
  /** @type {Phase} */
  #phase = "connecting";
  #queuePosition = 0;
  #muted = false;
  #paused = false;
  #latestReply = 0;
  #writing = false;
  #playing = false;
  #samplesToFrame = 0;
  #overWebRtc = false;
  #early = new EarlySpeech();

  /**
   * @param {CallListener} listener
   * @param {import("./camera.js").Camera} camera
   */
  constructor(listener, camera) {
    this.#listener = listener;
    this.#camera = camera;
    this.#devices = new AudioDevices({
      onCapture: (microphone, loudspeaker) => this.#capture(microphone, loudspeaker),
      onPlayer: (status) => {
        if (this.#overWebRtc) return;
        this.#progress.update(status, this.#devices.outputLatencyMs);
        this.transcript.notePlayed(status);
        listener.onPlayer(status);
        if (this.#playing === status.playing) return;
        this.#playing = status.playing;
        this.#report();
      },
      onMicrophoneLost: (error) => this.#noteMicrophone(error),
      onFailure: (error) => this.end(error),
    });
  }

  get active() {
    return !this.#ending.signal.aborted;
  }

  get hasMicrophone() {
    return !this.#microphoneProblem;
  }

  /**
   * @param {{microphone: string, loudspeaker: string}} devices
   * @param {() => Promise<Plan>} prepare
   */
  async start({ microphone, loudspeaker }, prepare) {
    try {
      this.#report();
      const plan = await prepare();
      if (!this.active) return;
      // The microphone comes before the socket, so that an unanswered prompt holds no place on the server.
      this.#report("permission");
      await this.#devices.open();
      await this.useMicrophone(microphone);
      if (loudspeaker) await this.useLoudspeaker(loudspeaker);
      if (!this.active) return;
      this.#report("connecting");
      this.#plan = plan;
      stayAwake(this.#ending.signal);
      await this.configure();
    } catch (error) {
      this.end(CallError.from(error));
    }
  }

  /** Takes up the present settings, unless the server has been sent them already. */
  async configure() {
    if (!this.#plan || this.recorder || !this.active) return;
    const request = ++this.#configurations;
    const options = await this.#plan.options().catch((error) => this.end(CallError.from(error)));
    if (!options || request !== this.#configurations || !this.active) return;
    if (this.#client && !this.#client.configure(options)) return;
    // A change to one of these takes another connection.
    const fixed = /** @type {const} */ (["halfDuplex", "agent", "transport"]);
    const moved = fixed.some((name) => options[name] !== this.#options[name]);
    if (!this.#client || moved) this.#connect(options);
  }

  /**
   * @param {string} text
   * @returns {boolean} whether it was taken
   */
  sendText(text) {
    if (!this.#client?.sendText(text)) return false;
    this.transcript.addTyped(text);
    if (this.#phase === "reconnecting") this.transcript.markUnsent(this.#client.textsDelivered);
    this.#expectation.begin();
    this.#report();
    return true;
  }

  /** A muted call sends silence, since the model acts only while it hears something. */
  toggleMute() {
    this.#muted = !this.#muted;
    this.#devices.mute(this.#muted || this.#paused);
    this.#report();
  }

  togglePause() {
    if (this.#paused) this.#client?.unpause();
    else this.#client?.pause();
    this.#setPaused(!this.#paused);
  }

  interrupt() {
    if (!this.#speaking || this.#paused) return;
    this.#progress.reportNow(this.#latestReply);
    this.#client?.interrupt();
  }

  /** @param {string} id */
  async useMicrophone(id) {
    const problem = await this.#devices.useMicrophone(id).catch(CallError.from);
    const running = await this.#devices.start();
    this.#noteMicrophone(running ? (problem ?? undefined) : new CallError("no_sound_device"));
  }

  /** @param {string} id */
  async useLoudspeaker(id) {
    if ((await this.#devices.useLoudspeaker(id)) || !this.active) return;
    this.#listener.onWarning("The loudspeaker chosen in the settings cannot be used.");
  }

  /** @param {CallError} [error] */
  end(error) {
    if (!this.active) return;
    this.#ending.abort();
    clearTimeout(this.#watchdog);
    this.#expectation.end();
    this.#camera.close();
    this.#client?.close();
    this.#devices.close();
    this.#listener.onEnd(error);
    this.#settle(error);
  }

  /** The server ends a reply before the user has heard it out, so the player has a say. */
  get #speaking() {
    return this.#writing || this.#playing;
  }

  /** @param {CallError} [problem] */
  #noteMicrophone(problem) {
    if (!this.active) return;
    this.#microphoneProblem = problem;
    this.#listener.onMicrophone(this.#devices.echoCancellation);
    this.#report();
  }

  /** @param {Options} options */
  #connect(options) {
    /** @param {ClientEvent} event */
    const onEvent = (event) => {
      this.#listener.onEvent(event);
      this.transcript.follow(event);
      this.#expectation.follow(event);
      this.#follow(event);
      this.#report();
    };
    this.#client?.close();
    this.#options = { ...options, key: this.#plan?.token, video: this.#camera.source !== null, lead: true };
    if (options.transport === "webrtc") this.#options.microphone = this.#devices.microphoneTrack();
    this.#client = new RealtimeClient(location.href, onEvent, this.#options);
    this.#endUnlessHeardWithin(CONNECTING_MS, "unreachable");
    this.#report("connecting");
  }

  /**
   * The client watches the connection only once the call is ready.
   *
   * @param {number} ms
   * @param {string} code
   */
  #endUnlessHeardWithin(ms, code) {
    clearTimeout(this.#watchdog);
    this.#watchdog = setTimeout(() => this.end(new CallError(code)), ms);
  }

  /** @param {Extract<ClientEvent, {type: "ready"}>} ready */
  #begin({ engine, extensions, transport, fallback }) {
    this.#overWebRtc = transport === "webrtc";
    clearTimeout(this.#watchdog);
    const ms = engine.playback_buffer_ms;
    if (typeof ms === "number") this.#devices.tellPlayer({ type: "lead", ms });
    this.#expectation.fullDuplex = engine.name === "minicpmo" && !this.#options.halfDuplex;
    const early = this.#overWebRtc ? null : this.#early.take(); // a track cannot carry sound late
    const unheard = this.#early.spoken && !early;
    const start = { transcribed: Boolean(extensions.transcripts), fallback, unheard };
    this.recorder = this.#plan?.record(this.transcript, start, this.#ending.signal);
    this.#phase = "live";
    if (!early) return;
    this.recorder?.addSound(early, new Float32Array(early.length));
    this.#client?.sendAudio(early);
  }

  /** @param {ClientEvent} event */
  #follow(event) {
    switch (event.type) {
      case "queued":
        this.#phase = "queued";
        this.#queuePosition = event.position;
        this.#early.forget();
        this.#endUnlessHeardWithin(QUEUE_SILENCE_MS, "queue_lost");
        break;
      case "admitted":
        this.#phase = "connecting";
        this.#endUnlessHeardWithin(CONNECTING_MS, "unreachable");
        break;
      case "ready":
        this.#begin(event);
        break;
      case "reconnecting":
        this.#phase = "reconnecting";
        this.transcript.markUnsent(this.#client?.textsDelivered);
        break;
      case "resumed":
        this.#phase = "live";
        this.transcript.markUnsent();
        break;
      case "paused":
      case "unpaused":
        this.#setPaused(event.type === "paused");
        break;
      case "text":
      case "audio":
        this.#latestReply = event.reply;
        this.#writing = true;
        if (event.type === "audio") this.#devices.tellPlayer(event);
        break;
      case "track":
        this.#devices.playTrack(event.track);
        break;
      case "buffered":
        this.#latestReply = event.reply;
        this.#writing = this.#playing = true;
        break;
      case "played":
        this.#playing = event.playing;
        this.transcript.notePlayed({ ...event, playedMs: event.ms });
        break;
      case "lead":
      case "duck":
      case "unduck":
        this.#devices.tellPlayer(event);
        break;
      case "flush":
      case "reply_end":
        if (event.reply >= this.#latestReply) this.#writing = false;
        this.#devices.tellPlayer(event);
        if (event.type === "flush") this.#progress.reportNow(event.reply);
        break;
      case "failure":
        if (event.code === "server_hangup") return this.end();
        if (this.#overWebRtc) this.transcript.markUnsent(this.#client?.textsDelivered);
        this.end(new CallError(event.code, event.message, event.retry_after_s));
    }
  }

  /** @param {boolean} paused */
  #setPaused(paused) {
    this.#paused = paused;
    this.#devices.mute(this.#muted || paused);
    this.#devices.tellPlayer({ type: "hold", held: paused });
    this.#report();
  }

  /**
   * @param {Float32Array} microphone
   * @param {Float32Array} loudspeaker
   */
  #capture(microphone, loudspeaker) {
    const level = loudness(microphone);
    this.#listener.onLevels(level, loudness(loudspeaker));
    if (this.#phase === "connecting" && this.#options.transport === "webrtc")
      this.#early.add(microphone, level);
    if (this.#paused || (this.#phase !== "live" && this.#phase !== "reconnecting")) return;
    this.recorder?.addSound(microphone, loudspeaker);
    if (this.#overWebRtc) return this.#client?.setCamera(this.#camera.track);
    this.#client?.sendAudio(microphone);
    void this.#sendPicture(microphone.length);
  }

  /**
   * One at the start of each second of sound. A timer would drift from that, and slows down in a hidden tab.
   *
   * @param {number} samples that were just sent
   */
  async #sendPicture(samples) {
    const due = this.#samplesToFrame <= 0;
    this.#samplesToFrame += (due ? INPUT_RATE : 0) - samples;
    const image = due ? await this.#camera.frame() : null;
    if (image && !this.#paused) this.#client?.sendImage(image);
  }

  #report(phase = this.#phase) {
    this.#phase = phase;
    if (!this.active) return;
    const silent = this.#expectation.waiting ? "thinking" : "listening";
    const live = this.#paused ? "paused" : this.#speaking ? "speaking" : silent;
    this.#listener.onStatus({
      state: phase === "live" ? live : phase,
      muted: this.#muted,
      paused: this.#paused,
      overWebRtc: this.#overWebRtc,
      queuePosition: this.#queuePosition,
      microphoneProblem: this.#microphoneProblem,
    });
  }
}

/** @param {Float32Array} samples */
function loudness(samples) {
  const power = samples.reduce((sum, sample) => sum + sample * sample, 0) / samples.length;
  return Math.min(1, Math.max(0, 1 - (10 * Math.log10(power)) / METER_FLOOR_DB));
}
