// Ducking, flushing, holding, and what the server is told about them.

import assert from "node:assert/strict";
import { test } from "node:test";
import { Progress } from "../../web/audio/progress.js";
import { largestDifference, tone } from "./signals.js";
import { PER_MS, Speaker } from "./speaker.js";

/** A speaker that is `ms` into a reply of 2 s, a low tone in packets of 40 ms. */
function midReply(ms = 505) {
  const speaker = new Speaker();
  const sound = tone(100, 24_000, 2000 * PER_MS);
  speaker.buffer.setLead(0);
  for (let at = 0; at < sound.length; at += 960) speaker.buffer.push(1, sound.subarray(at, at + 960));
  speaker.wait(ms);
  return speaker;
}

/** The peak of the next `ms`. */
function peak(speaker, ms) {
  speaker.wait(ms);
  return Math.max(...speaker.heard.subarray(-ms * PER_MS).map(Math.abs));
}

function assertNoClick({ heard }) {
  assert.ok(largestDifference(heard.subarray(1), heard) < 0.015); // the tone's own largest step is 0.013
}

test("a duck reaches a fifth within 20 ms, and ends as smoothly", () => {
  const speaker = midReply(502);
  speaker.buffer.duck(1);
  speaker.wait(20);
  assert.equal(peak(speaker, 100).toFixed(3), "0.100");
  speaker.buffer.duck(0);
  speaker.wait(20);
  assert.equal(peak(speaker, 100).toFixed(3), "0.500");
  assertNoClick(speaker);
});

test("a flush fades to silence within 20 ms at any moment, ducked or not", () => {
  for (let ms = 500; ms < 540; ms++) {
    const speaker = midReply(ms - 100);
    speaker.buffer.duck(ms % 2);
    speaker.wait(100);
    speaker.buffer.flush(1);
    speaker.wait(20);
    assert.equal(peak(speaker, 100), 0);
    assertNoClick(speaker);
    assert.deepEqual([speaker.buffer.playing, speaker.buffer.status.playedMs], [false, ms + 15]);
  }
});

test("a flushed reply's late sound is dropped, and the next reply is whole and loud", () => {
  const speaker = midReply();
  speaker.buffer.duck(1);
  speaker.buffer.flush(1);
  speaker.wait(20);
  speaker.push(1000);
  assert.equal(peak(speaker, 500), 0);
  speaker.end();
  const { sent, speech } = speaker.turn([0]);
  assert.deepEqual(speech, sent);
});

test("a flush spares a later reply that is already queued", () => {
  const speaker = midReply();
  speaker.end();
  const next = speaker.push(200);
  speaker.buffer.flush(1);
  speaker.wait(215);
  assert.deepEqual(speaker.heard.subarray(-next.length), next);
});

test("a reply that is flushed during its lead makes no sound", () => {
  const speaker = new Speaker();
  speaker.push(1000);
  speaker.wait(100);
  speaker.buffer.flush(1);
  assert.equal(peak(speaker, 500), 0);
});

test("a hold is silent, does not click, and loses nothing", () => {
  const speaker = midReply(502);
  speaker.buffer.held = true;
  speaker.wait(20);
  assert.equal(peak(speaker, 3000), 0);
  assert.equal(Math.round(speaker.buffer.status.queuedMs), 2000 - 502 - 15);
  speaker.buffer.held = false;
  assert.equal(peak(speaker, 1500).toFixed(3), "0.500");
  assertNoClick(speaker);
  assert.equal(speaker.buffer.status.playedMs, 2000);
});

test("a reply that is flushed while held is not heard again", () => {
  const speaker = midReply();
  speaker.buffer.held = true;
  speaker.wait(100);
  speaker.buffer.flush(1);
  speaker.buffer.held = false;
  assert.equal(peak(speaker, 100), 0);
});

test("reports count sound that has left the loudspeaker, without the lead or a gap", () => {
  const speaker = new Speaker();
  const reports = [];
  const progress = new Progress((reply, ms) => reports.push([reply, ms]));
  const run = (ms) => {
    for (let passed = 0; passed < ms; passed += 50) {
      speaker.wait(50);
      progress.update(speaker.buffer.status, 30);
    }
  };
  speaker.push(600);
  run(2000);
  speaker.push(200);
  speaker.end();
  run(1000);
  assert.deepEqual(
    reports,
    [20, 270, 520, 600, 800].map((ms) => [1, ms]),
  );
  progress.reportNow(2);
  assert.deepEqual(reports.at(-1), [2, 0]);
});
