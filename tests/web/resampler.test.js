import assert from "node:assert/strict";
import { test } from "node:test";
import { Resampler } from "../../web/client/resampler.js";
import { concatenate, largestDifference, random, tone } from "./signals.js";

const DEVICE_RATES = [8000, 16_000, 22_050, 44_100, 48_000, 96_000];
const CONVERSIONS = DEVICE_RATES.flatMap((rate) => [
  [rate, 16_000],
  [24_000, rate],
]);

function resample(samples, from, to) {
  const resampler = new Resampler(from, to);
  const output = new Float32Array(Math.ceil((samples.length * to) / from) + 100);
  resampler.write(samples);
  return output.subarray(0, resampler.read(output));
}

/** Without the first 20 ms, where a tone's sudden start rings. */
function settled(samples, rate) {
  return samples.subarray(Math.round(rate / 50));
}

for (const [from, to] of CONVERSIONS) {
  test(`${from} to ${to} Hz: streamed equals whole`, () => {
    const next = random(1);
    const noise = Float32Array.from({ length: from / 2 }, () => next() - 0.5);
    const resampler = new Resampler(from, to);
    const pieces = [];
    for (let start = 0; start < noise.length; ) {
      const end = start + Math.floor(next() * 300);
      resampler.write(noise.subarray(start, end));
      start = end;
      for (let full = true; full; ) {
        const piece = new Float32Array(1 + Math.floor(next() * 200));
        pieces.push(piece.subarray(0, resampler.read(piece)));
        full = pieces.at(-1).length === piece.length;
      }
    }
    assert.deepEqual(concatenate(pieces), resample(noise, from, to));
  });

  test(`${from} to ${to} Hz: tones keep their pitch, level and timing, and gain no images`, () => {
    for (const hertz of [200, 0.4 * Math.min(from, to)]) {
      const output = resample(tone(hertz, from, from), from, to);
      assert.ok(output.length > 0.995 * to && output.length <= to);
      const exact = tone(hertz, to, output.length);
      assert.ok(largestDifference(settled(output, to), settled(exact, to)) < 5e-4);
    }
  });
}

for (const [from, to] of CONVERSIONS.filter(([from, to]) => to < from)) {
  test(`${from} to ${to} Hz: what lies above the new band is 70 dB down, not aliased`, () => {
    for (let hertz = 0.501 * to; hertz < from / 2; hertz *= 1.03) {
      const output = settled(resample(tone(hertz, from, from / 10), from, to), to);
      const peak = Math.max(...output.map(Math.abs));
      assert.ok(output.length > 0 && peak < 0.5 * 10 ** (-70 / 20), `${hertz} Hz came through at ${peak}`);
    }
  });
}
