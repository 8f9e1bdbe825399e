import assert from "node:assert/strict";
import { test } from "node:test";
import { Settings } from "../../web/settings.js";

const CASCADE = { name: "cascade", languages: ["en"] };
const MINICPMO = { name: "minicpmo", languages: ["en", "zh"] };

function stored(text) {
  globalThis.localStorage = { getItem: (key) => (key === "duplex-server.settings" ? text : null) };
  return new Settings();
}

test("settings of version 1 are read, and fitted to each engine", () => {
  const settings = stored(
    '{"version":1,"preset":"zh-assistant","barge_in":false,"end_of_turn_ms":900,"listen_prob_scale":2}',
  );
  assert.deepEqual(settings.optionsFor(CASCADE).settings, { barge_in: false, end_of_turn_ms: 900 });
  assert.equal(settings.optionsFor(CASCADE).prompt, undefined);
  assert.deepEqual(settings.optionsFor(MINICPMO).settings, {
    barge_in: false,
    listen_prob_scale: 2,
    language: "zh",
  });
  assert.match(settings.optionsFor(MINICPMO).prompt, /中文/);
});

test("a bad value costs only itself", () => {
  const settings = stored(
    '{"version":1,"prompt":"Hi.","end_of_turn_ms":1,"barge_in_sensitivity":[],"barge_in":0}',
  );
  assert.deepEqual(settings.optionsFor(CASCADE), {
    prompt: "Hi.",
    settings: {},
    halfDuplex: undefined,
    transcripts: undefined,
  });
});

test("what is broken or of another version gives the defaults", () => {
  for (const text of ["{", "null", "[]", '{"prompt":"Hi."}', '{"version":2,"prompt":"Hi."}']) {
    assert.deepEqual(stored(text).values, stored(null).values);
  }
});

test("settings work where storage is forbidden", () => {
  delete globalThis.localStorage;
  const settings = new Settings();
  settings.change({ prompt: "Hi." });
  assert.equal(settings.optionsFor(CASCADE).prompt, "Hi.");
});
