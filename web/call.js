import { AudioDevices } from "./audio/devices.js";
import { Progress } from "./audio/progress.js";
import { Recording } from "./audio/recording.js";
import { CallError } from "./call-error.js";
import { INPUT_RATE, RealtimeClient } from "./client/index.js";
import { stayAwake } from "./wake-lock.js";

/** @import { PlayerStatus } from "./audio/playback-buffer.js" */
/** @import { ClientEvent, Options } from "./client/index.js" */

const METER_FLOOR_DB = -60;

/** @typedef {"permission" | "connecting" | "queued" | "live" | "reconnecting"} Phase */

/**
 * @typedef {object} CallStatus
 * @property {Exclude<Phase, "live"> | "listening" | "speaking" | "paused"} state
 * @property {boolean} muted
 * @property {boolean} paused
 * @property {number} queuePosition
 */

/**
 * @typedef {object} CallListener
 * @property {(status: CallStatus) => void} onStatus
 * @property {(event: ClientEvent) => void} onEvent
 * @property {(caller: number, assistant: number) => void} onLevels from 0 to 1
 * @property {(status: PlayerStatus) => void} onPlayer
 * @property {(echoCancellation: boolean | undefined) => void} onMicrophone
 * @property {(message: string) => void} onWarning
 * @property {(error?: CallError) => void} onEnd the last event, sent once
 */

/** Joins the audio devices and the camera to the server for one call. Construct it during a click. */
export class Call {
  /** The caller on the left and the assistant on the right, as they were heard. */
  recording = new Recording(2);
  #listener;
  #devices;
  #camera;
  /** @type {RealtimeClient | undefined} */
  #client;
  #progress = new Progress((reply, ms) => this.#client?.reportPlayed(reply, ms));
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
        this.#progress.update(status, this.#devices.outputLatencyMs);
        listener.onPlayer(status);
        if (this.#playing === status.playing) return;
        this.#playing = status.playing;
        this.#report();
      },
      onFailure: (error) => this.end(error),
    });
  }

  get active() {
    return !this.#ending.signal.aborted;
  }

  /**
   * @param {{microphone: string, loudspeaker: string}} devices
   * @param {() => Promise<{options: Options, tokens: string[]}>} prepare
   */
  async start({ microphone, loudspeaker }, prepare) {
    try {
      this.#report();
      const { options, tokens } = await prepare();
      if (!this.active) return;
      // The microphone comes before the socket, so that an unanswered prompt holds no place on the server.
      this.#report("permission");
      await this.#devices.open(microphone);
      if (loudspeaker) await this.useLoudspeaker(loudspeaker);
      if (!this.active) return;
      this.#listener.onMicrophone(this.#devices.echoCancellation);
      this.#report("connecting");
      this.#connect({ ...options, video: this.#camera.source !== null }, tokens);
      stayAwake(this.#ending.signal);
    } catch (error) {
      this.end(CallError.from(error));
    }
  }

  /**
   * @param {string} text
   * @returns {boolean} whether it was taken
   */
  sendText(text) {
    return this.#client?.sendText(text) ?? false;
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
    if (!this.#speaking) return;
    this.#progress.reportNow(this.#latestReply);
    this.#client?.interrupt();
  }

  /** @param {string} id */
  async useMicrophone(id) {
    try {
      await this.#devices.useMicrophone(id);
      this.#listener.onMicrophone(this.#devices.echoCancellation);
    } catch (error) {
      this.end(CallError.from(error));
    }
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
    this.#camera.close();
    this.#client?.close();
    this.#devices.close();
    this.#listener.onEnd(error);
  }

  /** The server ends a reply before the user has heard it out, so the player has a say. */
  get #speaking() {
    return this.#writing || this.#playing;
  }

  /**
   * @param {Options} options
   * @param {string[]} tokens
   */
  #connect(options, [key, ...others]) {
    /** @param {ClientEvent} event */
    const onEvent = (event) => {
      if (event.type === "failure" && event.code === "unauthorized" && others.length) {
        return this.#connect(options, others);
      }
      this.#listener.onEvent(event);
      this.#follow(event);
      this.#report();
    };
    this.#client = new RealtimeClient(location.href, onEvent, { ...options, key });
  }

  /** @param {ClientEvent} event */
  #follow(event) {
    switch (event.type) {
      case "queued":
        this.#phase = "queued";
        this.#queuePosition = event.position;
        break;
      case "ready": {
        const ms = event.engine.playback_buffer_ms;
        if (typeof ms === "number") this.#devices.tellPlayer({ type: "lead", ms });
        this.#phase = "live";
        break;
      }
      case "reconnecting":
      case "resumed":
        this.#phase = event.type === "resumed" ? "live" : "reconnecting";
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
    this.#listener.onLevels(loudness(microphone), loudness(loudspeaker));
    if (this.#paused || (this.#phase !== "live" && this.#phase !== "reconnecting")) return;
    this.recording.add(microphone, loudspeaker);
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
    const live = this.#paused ? "paused" : this.#speaking ? "speaking" : "listening";
    this.#listener.onStatus({
      state: phase === "live" ? live : phase,
      muted: this.#muted,
      paused: this.#paused,
      queuePosition: this.#queuePosition,
    });
  }
}

/** @param {Float32Array} samples */
function loudness(samples) {
  const power = samples.reduce((sum, sample) => sum + sample * sample, 0) / samples.length;
  return Math.min(1, Math.max(0, 1 - (10 * Math.log10(power)) / METER_FLOOR_DB));
}
