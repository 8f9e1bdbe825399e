import assert from "node:assert/strict";
import { test } from "node:test";
import { Jitter } from "../../web/client/jitter.js";
import { concatenate, largestDifference, random } from "./signals.js";
import { PER_MS, Speaker } from "./speaker.js";

/** Each engine's lead, its pieces' length, and when it sends each. */
const DELIVERIES = {
  "MiniCPM-o": [250, 1000, (index) => 1000 * index],
  "the CPU engine": [40, 200, (index) => Math.max(0, 200 * index - 300)],
};

for (const [engine, [leadMs, pieceMs, sentMs]] of Object.entries(DELIVERIES)) {
  for (const packetMs of [pieceMs, 40]) {
    test(`150 ms of jitter leaves no gap in the speech of ${engine}, in packets of ${packetMs} ms`, () => {
      for (let seed = 0; seed < 30; seed++) {
        const next = random(seed);
        // The first seeds are the worst cases: the first few packets, which set the pace, are quick and all else slow.
        const lagMs = (index) => (seed < 6 ? 150 * (index > seed) : Math.round(150 * next()));
        const arrivals = Array.from({ length: 4000 / packetMs }, (_, index) => {
          return [sentMs(Math.floor((index * packetMs) / pieceMs)) + lagMs(index), packetMs];
        });
        const speaker = new Speaker();
        speaker.buffer.setLead(leadMs);
        const { sent, speech, leadMs: waitedMs } = speaker.play(arrivals);
        assert.deepEqual(speech, sent, `seed ${seed}`);
        assert.ok(waitedMs <= (packetMs === pieceMs ? leadMs : Math.max(leadMs, 120)), `seed ${seed}`);
      }
    });
  }
}

test("jittered pieces play as one unbroken sound after a short lead", () => {
  const next = random(3);
  // The worst case: the first piece, which sets the pace, is the quickest.
  const lags = [30, ...Array.from({ length: 30 }, () => 30 + Math.floor(next() * 240))];
  const { sent, speech, leadMs } = new Speaker().turn(lags);
  assert.deepEqual(speech, sent);
  assert.equal(leadMs, 250);
});

test("the lead that an engine asks for is kept from turn to turn, within bounds", () => {
  const speaker = new Speaker();
  speaker.buffer.setLead(60);
  assert.deepEqual([speaker.turn([0]).leadMs, speaker.turn([0]).leadMs], [60, 60]);
  speaker.buffer.setLead(1e9);
  assert.equal(speaker.turn([0]).leadMs, 1000);
});

test("a turn's tail plays out, however short or long", () => {
  for (const [lags, lastMs] of [
    [[50], 20],
    [[50, 90], 160],
    [[50, 90], 1280],
  ]) {
    const { sent, speech } = new Speaker().turn(lags, lastMs);
    assert.deepEqual(speech, sent);
  }
});

test("after an underrun the same jitter gives no second gap, in that turn or the next", () => {
  const speaker = new Speaker();
  const lags = [50, 500, 50, 550, 50];
  const first = speaker.turn(lags);
  assert.ok(first.gapMs > 200 && first.gapMs <= 300);
  assert.equal(first.speech.length - first.sent.length, 300 * PER_MS);
  assert.equal(speaker.turn(lags).gapMs, 0);
});

test("an underrun does not click", () => {
  const { speech, gapMs } = new Speaker().turn([50, 700]);
  assert.ok(gapMs > 0);
  assert.ok(largestDifference(speech.subarray(1), speech) < 0.01);
});

test("an outage is counted as a gap, but does not slow the next turn", () => {
  const speaker = new Speaker();
  speaker.turn([0, 5000]);
  assert.deepEqual([speaker.buffer.status.gaps, speaker.turn([0]).leadMs], [1, 250]);
});

test("the lead is bounded after a stall, and clean turns win it back", () => {
  const speaker = new Speaker();
  speaker.turn([0, 1200]);
  const leads = Array.from({ length: 18 }, () => speaker.turn([0]).leadMs);
  assert.equal(leads[0], 1000);
  assert.deepEqual(leads.slice(-2), [250, 250]);
});

test("running dry before a turn's end is announced is not an underrun", () => {
  const speaker = new Speaker();
  speaker.push(100);
  speaker.wait(2000);
  assert.equal(speaker.buffer.playing, true);
  speaker.end();
  assert.equal(speaker.buffer.playing, false);
  assert.equal(speaker.turn([0]).leadMs, 250);
});

test("a turn that starts over the last one's tail waits for it and no longer", () => {
  const speaker = new Speaker();
  const first = speaker.push(1200);
  speaker.end();
  speaker.wait(1000);
  const second = speaker.push(1000);
  speaker.wait(1450);
  assert.deepEqual(speaker.heard.subarray(250 * PER_MS), concatenate([first, second]));
});

test("a flood keeps only the newest 30 s", () => {
  const speaker = new Speaker();
  const pieces = Array.from({ length: 40 }, () => speaker.push(1000));
  speaker.end();
  speaker.wait(30_000);
  assert.equal(speaker.buffer.playing, false);
  assert.deepEqual(speaker.heard, concatenate(pieces.slice(10)));
});

test("new advice sets the next turn's lead, and keeps what a gap has added", () => {
  const speaker = new Speaker();
  speaker.buffer.setLead(40);
  assert.equal(speaker.turn([0, 100]).leadMs, 40);
  speaker.buffer.setLead(300);
  assert.equal(speaker.turn([0, 400]).leadMs, 300 + 60 + 100);
  speaker.buffer.setLead(30);
  const leads = Array.from({ length: 4 }, () => speaker.turn([0]).leadMs);
  assert.deepEqual(leads, [140, 90, 40, 30]);
});

test("with an idle server's short lead, measured jitter of 150 ms leaves no gap", () => {
  const next = random(1);
  const lagMs = () => Math.round(150 * next());
  let turnsWithGap = 0;
  for (let call = 0; call < 4; call++) {
    const [speaker, jitter] = [new Speaker(), new Jitter()];
    for (const leadMs of [250, 42, 30, 30, 30]) {
      const [quiet, lags] = [0, 1].map(() => Array.from({ length: 5 }, lagMs));
      for (const ms of quiet) jitter.add(ms);
      speaker.buffer.setLead(leadMs + jitter.allowanceMs(lags[0]));
      turnsWithGap += speaker.turn(lags).gapMs > 0;
      for (const ms of lags) jitter.add(ms);
    }
  }
  assert.equal(turnsWithGap, 0);
});
