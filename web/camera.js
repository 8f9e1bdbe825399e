import { listDevices, openDevice, release } from "./media.js";

const LONG_SIDE = 640; // the model scales a frame to about this area anyway
const QUALITY = 0.7;

/** @typedef {"user" | "environment" | "screen"} Source the front camera, the back one, or a shared screen */

/**
 * @typedef {object} CameraListener
 * @property {(source: Source | null, canFlip: boolean) => void} onSource
 * @property {(message: string) => void} onWarning
 */

/** @type {Record<string, string>} */
const PROBLEMS = {
  NotAllowedError: "The camera is blocked. Allow it for this site, from the icon beside the address bar.",
  NotFoundError: "No camera was found.",
  NotReadableError: "The camera could not be opened. Another app may be using it.",
};

/** What the assistant sees: at most one camera or screen, shown in a video element. */
export class Camera {
  /** @type {Source | null} */
  source = null;
  #video;
  #listener;
  #canvas = document.createElement("canvas");
  /** @type {MediaStream | null} */
  #stream = null;
  #requests = 0;

  /**
   * @param {HTMLVideoElement} video
   * @param {CameraListener} listener
   */
  constructor(video, listener) {
    this.#video = video;
    this.#listener = listener;
  }

  /**
   * @param {Source} source
   * @param {string} [id] of a camera, which wins over the side that `source` names
   */
  async open(source, id = "") {
    this.close(); // first, because a phone runs one camera at a time
    const request = this.#requests;
    try {
      const stream = await (source === "screen"
        ? navigator.mediaDevices.getDisplayMedia({ video: true })
        : openDevice("video", { facingMode: source, width: { ideal: LONG_SIDE } }, id));
      const cameras = await listDevices("videoinput");
      if (request !== this.#requests) return release(stream); // it was closed while the browser was asking
      for (const track of stream.getTracks()) track.onended = () => this.close();
      const facing = stream.getTracks()[0].getSettings().facingMode;
      this.#show(
        stream,
        facing === "user" || facing === "environment" ? facing : source,
        source !== "screen" && cameras.length > 1,
      );
    } catch (error) {
      const name = error instanceof Error ? error.name : "";
      if (source !== "screen") this.#listener.onWarning(PROBLEMS[name] ?? "The camera could not be opened.");
      else if (name !== "NotAllowedError") this.#listener.onWarning("The screen could not be shared.");
    }
  }

  /** Whether a camera is on, as against a screen or nothing. */
  get filming() {
    return this.source === "user" || this.source === "environment";
  }

  get track() {
    return this.#stream?.getTracks()[0] ?? null;
  }

  /** Turns to the other side, or where cameras have no sides, as on a desktop, to the next one. */
  async flip() {
    const { facingMode, deviceId } = this.#stream?.getTracks()[0].getSettings() ?? {};
    if (facingMode) return this.open(facingMode === "user" ? "environment" : "user");
    const cameras = await listDevices("videoinput");
    const next = cameras[(cameras.findIndex((camera) => camera.deviceId === deviceId) + 1) % cameras.length];
    if (this.filming) await this.open("user", next?.deviceId);
  }

  close() {
    this.#requests++;
    if (this.#stream) release(this.#stream);
    this.#show(null, null, false);
  }

  /** @returns {Promise<Uint8Array | null>} the present picture as a JPEG file, if there is one */
  async frame() {
    const { videoWidth, videoHeight } = this.#video;
    const stream = this.#stream;
    if (!stream || !videoWidth) return null;
    const scale = Math.min(1, LONG_SIDE / Math.max(videoWidth, videoHeight));
    const canvas = this.#canvas;
    canvas.width = Math.round(videoWidth * scale);
    canvas.height = Math.round(videoHeight * scale);
    canvas.getContext("2d")?.drawImage(this.#video, 0, 0, canvas.width, canvas.height);
    /** @type {Blob | null} */
    const file = await new Promise((resolve) => canvas.toBlob(resolve, "image/jpeg", QUALITY));
    const bytes = await file?.arrayBuffer();
    return bytes && stream === this.#stream ? new Uint8Array(bytes) : null;
  }

  /**
   * @param {MediaStream | null} stream
   * @param {Source | null} source
   * @param {boolean} canFlip
   */
  #show(stream, source, canFlip) {
    this.#stream = this.#video.srcObject = stream;
    this.source = source;
    this.#listener.onSource(source, canFlip);
  }
}
