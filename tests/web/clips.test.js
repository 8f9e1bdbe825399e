import assert from "node:assert/strict";
import { test } from "node:test";
import { prepareClip } from "../../web/audio/voice-clip.js";
import { concatenate, tone } from "./signals.js";

const sound = (seconds) => tone(200, 16_000, seconds * 16_000);
const silence = (seconds) => new Float32Array(seconds * 16_000);

test("a voice that is silent or short is refused with the reason, however it is padded", () => {
  assert.throws(() => prepareClip(silence(0)), /silent/);
  assert.throws(() => prepareClip(sound(5).map((sample) => sample / 100)), /silent/);
  assert.throws(() => prepareClip(concatenate([silence(2), sound(0.9), silence(2)])), /less than 1 second/);
});

test("a voice is cut at 10 s, counted from just before its first sound", () => {
  const whole = prepareClip(concatenate([silence(12), sound(3)]));
  assert.deepEqual([whole.cut, Math.round(whole.samples.length / 1600)], [false, 32]);
  const long = prepareClip(sound(11));
  assert.deepEqual([long.cut, long.samples.length], [true, 160_000]);
});
