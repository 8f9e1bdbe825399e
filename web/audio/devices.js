import { CallError } from "../call-error.js";
import { openDevice, release } from "../media.js";

/** @import { PlayerCommand, PlayerStatus } from "./playback-buffer.js" */

/** @type {Record<string, string>} */
const MICROPHONE_ERRORS = {
  NotAllowedError: "microphone_denied",
  SecurityError: "microphone_denied",
  NotFoundError: "microphone_missing",
};
const START_MS = 5000;
// With PulseAudio, Firefox freezes the tab for good if `outputLatency` is read during an audio callback.
const LATENCY_UNREADABLE = /Linux.*Firefox\//.test(navigator.userAgent);
const USUAL_LATENCY_MS = 40;
const PROCESSING = { channelCount: 1, echoCancellation: true, noiseSuppression: true, autoGainControl: true };

/**
 * @typedef {object} DeviceListener
 * @property {(microphone: Float32Array, loudspeaker: Float32Array) => void} onCapture 40 ms at `INPUT_RATE`
 * @property {(status: PlayerStatus) => void} [onPlayer]
 * @property {(error: CallError) => void} onMicrophoneLost
 * @property {(error: CallError) => void} onFailure
 */

/** @returns {CallError | null} what rules out any call from this page in this browser */
export function missingSupport() {
  if (!isSecureContext) return new CallError("insecure_origin");
  if (!globalThis.AudioWorkletNode) return new CallError("unsupported_browser");
  return null;
}

/** The microphone and loudspeaker of one call. Construct it during a click, or browsers keep it silent. */
export class AudioDevices {
  // No rate is asked for: Firefox and Safari refuse a microphone whose rate is not the context's.
  #context = new AudioContext();
  #listener;
  #closed = false;
  #muted = false;
  #requests = 0;
  /** @type {MediaStreamAudioSourceNode | undefined} */
  #source;
  /** @type {AudioWorkletNode | undefined} */
  #capture;
  /** @type {AudioWorkletNode | undefined} */
  #player;
  /** @type {MediaStreamAudioDestinationNode | undefined} */
  #outgoing;
  /** @type {{element: HTMLAudioElement, source: MediaStreamAudioSourceNode} | undefined} */
  #incoming;

  /** @param {DeviceListener} listener */
  constructor(listener) {
    this.#listener = listener;
  }

  /** Whether the browser granted it, or undefined where it does not say. */
  get echoCancellation() {
    const mode = this.#source?.mediaStream.getTracks()[0].getSettings().echoCancellation;
    return mode === undefined ? undefined : Boolean(mode);
  }

  get outputLatencyMs() {
    if (LATENCY_UNREADABLE) return USUAL_LATENCY_MS;
    return 1000 * (this.#context.baseLatency + (this.#context.outputLatency ?? 0));
  }

  /** The microphone as one track, which lasts through a change of device and is silent without one. */
  microphoneTrack() {
    if (!this.#outgoing) {
      this.#outgoing = new MediaStreamAudioDestinationNode(this.#context, { channelCount: 1 });
      this.#capture?.connect(this.#outgoing); // its silence keeps the track running
      this.#source?.connect(this.#outgoing);
    }
    return this.#outgoing.stream.getTracks()[0];
  }

  /** @param {MediaStreamTrack} track is played as the player is, so it has the same loudspeaker and is captured too */
  playTrack(track) {
    if (this.#closed || !this.#capture) return;
    this.#releaseTrack();
    const srcObject = new MediaStream([track]);
    // Chromium gives Web Audio a remote track's sound only while an element plays it.
    const element = Object.assign(new Audio(), { srcObject, muted: true, autoplay: true });
    const source = this.#context.createMediaStreamSource(srcObject);
    source.connect(this.#context.destination);
    source.connect(this.#capture, 0, 1);
    this.#incoming = { element, source };
  }

  /** Until there is a microphone, silence is captured. */
  async open() {
    await Promise.all(
      ["capture.worklet.js", "playback.worklet.js"].map((file) =>
        this.#context.audioWorklet.addModule(new URL(file, import.meta.url)),
      ),
    ).catch(() => {
      throw new CallError("unreachable");
    });
    if (this.#closed) return;
    const listener = this.#listener;
    this.#capture = this.#addWorklet("capture", 2, ([heard, played]) => listener.onCapture(heard, played));
    this.#player = this.#addWorklet("playback", 0, (status) => listener.onPlayer?.(status));
    this.#player.connect(this.#capture, 0, 1);
  }

  /** @returns {Promise<boolean>} false if sound does not start, as in Firefox on a machine with no sound device */
  async start() {
    if (this.#closed) return false;
    await Promise.race([this.#context.resume(), new Promise((resolve) => setTimeout(resolve, START_MS))]);
    return this.#context.state === "running";
  }

  /**
   * @param {string} id of a device, or empty for the default
   * @throws {CallError}
   */
  async useMicrophone(id) {
    if (!this.#capture) return;
    const request = ++this.#requests;
    this.#releaseMicrophone(); // first, because a phone runs one microphone at a time
    if (!navigator.mediaDevices) throw new CallError("microphone_missing");
    const stream = await openDevice("audio", PROCESSING, id).catch((error) => {
      throw new CallError(MICROPHONE_ERRORS[error.name] ?? "microphone_busy");
    });
    // The call may have been ended, or another microphone picked, while the browser was asking for permission.
    if (this.#closed || request !== this.#requests) return release(stream);
    stream.getTracks()[0].onended = () => this.#listener.onMicrophoneLost(new CallError("microphone_lost"));
    this.#source = this.#context.createMediaStreamSource(stream);
    this.#source.connect(this.#capture);
    if (this.#outgoing) this.#source.connect(this.#outgoing);
    this.mute(this.#muted);
  }

  /**
   * @param {string} id
   * @returns {Promise<boolean>} false if the browser refused that loudspeaker
   */
  async useLoudspeaker(id) {
    const context = /** @type {{setSinkId?: (id: string) => Promise<void>}} */ (this.#context);
    try {
      await context.setSinkId?.(id);
      return true;
    } catch {
      return false;
    }
  }

  /** @param {PlayerCommand} command */
  tellPlayer(command) {
    this.#player?.port.postMessage(command);
  }

  /** @param {boolean} muted */
  mute(muted) {
    this.#muted = muted;
    for (const track of this.#source?.mediaStream.getTracks() ?? []) track.enabled = !muted;
  }

  close() {
    if (this.#closed) return;
    this.#closed = true;
    this.#releaseMicrophone();
    this.#releaseTrack();
    void this.#context.close();
  }

  #releaseTrack() {
    if (!this.#incoming) return;
    this.#incoming.source.disconnect();
    this.#incoming.element.srcObject = null;
  }

  #releaseMicrophone() {
    if (!this.#source) return;
    this.#source.disconnect();
    release(this.#source.mediaStream);
    this.#source = undefined;
  }

  /**
   * @param {string} name
   * @param {number} numberOfInputs
   * @param {(message: any) => void} onMessage
   */
  #addWorklet(name, numberOfInputs, onMessage) {
    const node = new AudioWorkletNode(this.#context, name, {
      numberOfInputs,
      channelCount: 1,
      channelCountMode: "explicit",
      outputChannelCount: [1],
    });
    node.port.onmessage = ({ data }) => {
      if (!this.#closed) onMessage(data);
    };
    node.onprocessorerror = () => this.#listener.onFailure(new CallError("audio_failed"));
    // Capture too: only a node that leads to the destination is sure to be run.
    node.connect(this.#context.destination);
    return node;
  }
}
