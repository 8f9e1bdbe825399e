// Media as the protocol carries it: in base64, or in binary frames where the server grants those.
// The wire is little-endian, as typed arrays are on every platform with a browser.

export const PCM16 = 1;
export const OPUS = 2;
export const IMAGE = 3;
const HEADER_BYTES = 8;
const FULL_SCALE = 2 ** 15;

/** @param {ArrayBufferView} data */
export function toBase64(data) {
  let binary = "";
  for (const byte of bytesOf(data)) binary += String.fromCharCode(byte);
  return btoa(binary);
}

/** @param {string} base64 */
export function fromBase64(base64) {
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  return bytes.buffer;
}

/** @param {ArrayBuffer} bytes */
export function fromPcm16(bytes) {
  return Float32Array.from(new Int16Array(bytes), (sample) => sample / FULL_SCALE);
}

/** @param {Float32Array} samples */
export function toPcm16(samples) {
  const pcm = new Int16Array(samples.length);
  for (let i = 0; i < pcm.length; i++) {
    pcm[i] = Math.max(-FULL_SCALE, Math.min(FULL_SCALE - 1, Math.round(samples[i] * FULL_SCALE)));
  }
  return pcm;
}

/**
 * @param {number} kind
 * @param {number} seq
 * @param {ArrayBufferView} body
 */
export function binaryFrame(kind, seq, body) {
  const frame = new Uint8Array(HEADER_BYTES + body.byteLength);
  frame[0] = kind;
  new DataView(frame.buffer).setUint32(4, seq, true);
  frame.set(bytesOf(body), HEADER_BYTES);
  return frame;
}

/** @param {ArrayBuffer} frame */
export function readFrame(frame) {
  const header = new DataView(frame, 0, HEADER_BYTES);
  return {
    kind: header.getUint8(0),
    reply: header.getUint16(2, true),
    seq: header.getUint32(4, true),
    body: frame.slice(HEADER_BYTES),
  };
}

/** @param {ArrayBufferView} data */
function bytesOf(data) {
  return new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
}
