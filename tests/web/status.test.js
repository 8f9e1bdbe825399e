import assert from "node:assert/strict";
import { test } from "node:test";
import { percentile, period, stateOf, tablesOf } from "../../web/status/figures.js";
import { History } from "../../web/status/history.js";
import { parse, quantile, total } from "../../web/status/series.js";

const BOUNDS = [0.1, 0.2, 0.5, 1];
const MISSES = "duplex_missed_units_total";

function histogram(seconds, labels = 'kind="listen"') {
  const buckets = [...BOUNDS, Infinity].map((bound) => {
    const count = seconds.filter((each) => each <= bound).length;
    return `duplex_lag_bucket{${labels},le="${bound === Infinity ? "+Inf" : bound}"} ${count}`;
  });
  return parse(buckets.join("\n"));
}

test("labels are unescaped, and comments and unreadable lines are passed over", () => {
  const text = '# HELP a 1\na{x="} \\"1\\", \\\\n\\n",y=""} 1.5e+3 17\nb NaN\n<html>\nc 0.0\r\n';
  assert.deepEqual(parse(text), [
    { name: "a", labels: { x: '} "1", \\n\n', y: "" }, value: 1500 },
    { name: "c", labels: {}, value: 0 },
  ]);
});

test("a percentile is interpolated, and says so when it is beyond the last bucket or there is none", () => {
  const series = histogram([0.15, 0.15, 0.15, 9]);
  assert.equal(percentile(series, "duplex_lag", 0.375), "150 ms");
  assert.equal(percentile(series, "duplex_lag", 0.99), "> 1 s");
  assert.equal(percentile(histogram([]), "duplex_lag", 0.5), "–");
});

test("a window's median lies in the bucket of the true one, through any replicas' restarts", () => {
  let seed = 1;
  const random = () => {
    seed = (seed * 48271) % 2147483647;
    return seed / 2147483647;
  };
  const replicas = ["a", "b", "c"].map((name) => ({ name, started: 0, seen: [] }));
  const history = new History();
  const steps = [];
  for (let at = 0; at < 60; at++) {
    steps.push([]);
    const reading = replicas.flatMap((replica) => {
      if (random() < 0.1) Object.assign(replica, { started: at, seen: [] });
      const fresh = Array.from({ length: 1 + 4 * random() }, () => random() ** 2);
      replica.seen.push(...fresh);
      if (at) steps[at].push(...fresh);
      const label = `replica="${replica.name}"`;
      return [
        ...histogram(replica.seen, label),
        ...parse(`process_start_time_seconds{${label}} ${replica.started}`),
      ];
    });
    history.add(reading, at);
    if (!at) continue;
    const truth = steps.slice(-3).flat();
    const median = truth.sort((a, b) => a - b)[Math.ceil(truth.length / 2) - 1];
    const { value } = quantile(history.between(at - 3, at), "duplex_lag", 0.5);
    const bucket = (seconds) => BOUNDS.findIndex((bound) => seconds <= bound + 1e-9);
    assert.equal(bucket(value), bucket(median), `at ${at}`);
  }
});

test("only what rose lately counts: not a first reading, a newcomer's past or a long absence", () => {
  const history = new History();
  const rise = (at, text) => {
    history.add(parse(text), at);
    return total(history.between(at - 1, at), MISSES);
  };
  assert.equal(rise(1000, `${MISSES} 50`), 0);
  assert.equal(rise(2000, `${MISSES} 52\n${MISSES}{kind="new"} 3\n${MISSES}{replica="b"} 900`), 5);
  assert.equal(rise(200_000, `${MISSES} 99`), 0);
  assert.equal(history.restartedAt, undefined);
  assert.equal(rise(202_000, `${MISSES} 4`), 4);
  assert.equal(history.restartedAt, 202_000);
  rise(600_000, `${MISSES} 4`);
  assert.deepEqual(history.between(0, Infinity), []);
});

test("the recent figures name the time that they cover, also after a long absence", () => {
  const history = new History();
  const periods = [0, 2000, 30_000, 60_000, 62_000, 200_000, 202_000].map((at) => {
    history.add(parse(`${MISSES} 1`), at);
    return period(history.measured(at - 60_000, at));
  });
  const opening = ["measuring", "last 2 s"];
  assert.deepEqual(periods, [...opening, "last 30 s", "last minute", "last minute", ...opening]);
});

test("the states are told apart", () => {
  for (const [text, label] of [
    ["ready 0", "Loading"],
    ["ready 0,engine_restarts_total 1", "Restarting the engine"],
    ["ready 0,slots 2,engine_restarts_total 1", "Stopping"],
    ["ready 1,slots 2,calls 1", "Ready"],
    ["ready 1,slots 2,calls 2", "Full"],
    ["ready 1,slots 2,missed_units_total 1,unit_lag_seconds_count 100", "Ready"],
    ["ready 1,slots 2,missed_units_total 2,unit_lag_seconds_count 100", "Running late"],
    ["ready 1,slots 16,late_replies_total 1", "Running late"],
    ["ready 1,slots 16,calls 3,overloaded 1", "Overloaded"],
    ['ready{replica="a"} 1,ready{replica="b"} 0,slots 2', "Partly ready"],
  ]) {
    const series = parse(`duplex_${text.replaceAll(",", "\nduplex_")}`);
    assert.equal(stateOf(series, series).label, label);
  }
});

test("a cluster is overloaded only if every ready replica is", () => {
  const labelWith = (overloaded) => {
    const lines = overloaded.map(
      (value, i) => `duplex_ready{replica="${i}"} 1\nduplex_overloaded{replica="${i}"} ${value}`,
    );
    return stateOf(parse([...lines, "duplex_slots 8"].join("\n")), []).label;
  };
  assert.deepEqual([labelWith([1, 0]), labelWith([1, 1])], ["Ready", "Overloaded"]);
});

test("a front end is named by its number", () => {
  const { memory } = tablesOf(parse('duplex_memory_bytes{of="frontend12"} 1'), []);
  assert.equal(memory[0].name, "Front end 12");
});

test("replicas' memory and endings are added, and of their pools the fullest is shown", () => {
  const replica = (name, share) => `duplex_pool_used_ratio{pool="llm",replica="${name}"} ${share}
duplex_memory_bytes{of="gpu",replica="${name}"} ${2 ** 30}
duplex_calls_ended_total{cause="new_cause",replica="${name}"} 2
duplex_calls_ended_total{cause="idle",replica="${name}"} 0\n`;
  const tables = Object.values(tablesOf(parse(replica("a", 0.5) + replica("b", 0.75)), []));
  assert.deepEqual(
    tables.flat().map(({ name, text }) => `${name} ${text}`),
    ["LLM 75%", "GPU 2.0 GiB", "New cause 4"],
  );
});
