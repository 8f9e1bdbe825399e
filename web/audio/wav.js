// WAV files of PCM16 at `INPUT_RATE`.

import { INPUT_RATE } from "../client/rates.js";
import { toPcm16 } from "../client/wire.js";

/** @param {Float32Array[]} channels of equal lengths */
export function interleave(...channels) {
  const frames = new Int16Array(channels.length * channels[0].length);
  channels.map(toPcm16).forEach((samples, channel) => {
    for (let i = 0; i < samples.length; i++) frames[channels.length * i + channel] = samples[i];
  });
  return frames;
}

/**
 * @param {BlobPart[]} pieces from `interleave`
 * @param {number} channels
 */
export function toWav(pieces, channels) {
  const data = new Blob(pieces);
  const frameBytes = 2 * channels;
  const header = [
    ["RIFF", Uint32Array.of(36 + data.size), "WAVE"],
    ["fmt ", Uint32Array.of(16), Uint16Array.of(1, channels)],
    [Uint32Array.of(INPUT_RATE, INPUT_RATE * frameBytes), Uint16Array.of(frameBytes, 16)],
    ["data", Uint32Array.of(data.size)],
  ];
  return new Blob([...header.flat(), data], { type: "audio/wav" });
}
