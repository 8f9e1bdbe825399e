// Clips for the assistant to speak like, as mono samples at `INPUT_RATE`.

import { INPUT_RATE } from "../client/index.js";

export const MAX_CLIP_SAMPLES = 10 * INPUT_RATE;
const MIN_CLIP_SAMPLES = INPUT_RATE;
const AUDIBLE = 0.01;
const RUN_UP_SAMPLES = 0.2 * INPUT_RATE;
const MAX_FILE_MB = 10;

/**
 * @param {Float32Array} samples
 * @returns {{samples: Float32Array, cut: boolean}} without the silence before the voice
 * @throws {RangeError} with the reason, in words for the user
 */
export function prepareClip(samples) {
  const onset = samples.findIndex((sample) => Math.abs(sample) > AUDIBLE);
  if (onset < 0) throw new RangeError("That clip is silent. Use one in which someone speaks.");
  const end = samples.findLastIndex((sample) => Math.abs(sample) > AUDIBLE) + 1;
  if (end - onset < MIN_CLIP_SAMPLES) {
    throw new RangeError("That clip has less than 1 second of sound. Five to ten seconds work best.");
  }
  const start = Math.max(0, onset - RUN_UP_SAMPLES);
  return { samples: samples.slice(start, start + MAX_CLIP_SAMPLES), cut: end - start > MAX_CLIP_SAMPLES };
}

/**
 * @param {Blob} file in any format that the browser plays
 * @throws {RangeError} with the reason, in words for the user
 */
export async function decodeClip(file) {
  if (file.size > MAX_FILE_MB * 2 ** 20) throw new RangeError(`That file is over ${MAX_FILE_MB} MB.`);
  let sound;
  try {
    sound = await new OfflineAudioContext(1, 1, INPUT_RATE).decodeAudioData(await file.arrayBuffer());
  } catch {
    throw new RangeError("This browser cannot read that file as sound. Try a WAV or MP3 file.");
  }
  const mono = new Float32Array(sound.length);
  for (let channel = 0; channel < sound.numberOfChannels; channel++) {
    const samples = sound.getChannelData(channel);
    for (let i = 0; i < mono.length; i++) mono[i] += samples[i] / sound.numberOfChannels;
  }
  return mono;
}
