import { element, setText } from "../ui/dom.js";
import { duration } from "./figures.js";
import { KEPT_MS } from "./history.js";
import { quantile, total } from "./series.js";

const BIN_MS = 10_000;
const BINS = KEPT_MS / BIN_MS;
const CEILINGS_S = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5];

/**
 * Draws p50 and p99 for each 10 s of the history, in an SVG of 100 by 100.
 *
 * @param {string} id of its card
 * @param {import("./history.js").History} history
 * @param {number} at
 * @param {string} histogram
 * @param {string} [misses] a counter whose rises are marked
 */
export function drawChart(id, history, at, histogram, misses = "") {
  const start = Math.ceil(at / BIN_MS) * BIN_MS - KEPT_MS; // on the clock, so that past bins keep their values
  const bins = Array.from({ length: BINS }, (_, i) =>
    history.between(start + i * BIN_MS, start + (i + 1) * BIN_MS),
  );
  const [p50, p99] = [0.5, 0.99].map((share) => bins.map((bin) => quantile(bin, histogram, share).value));
  const most = Math.max(...p99.map((seconds) => seconds || 0));
  const ceiling = CEILINGS_S.find((seconds) => seconds >= most) ?? most;
  const marks = bins.map((bin, i) =>
    total(bin, misses) ? `M${x(i - 0.5)} 0H${x(i + 0.5)}V100H${x(i - 0.5)}z` : "",
  );
  const paths = { p50: line(p50, ceiling), p99: line(p99, ceiling), missed: marks.join("") };
  for (const [name, path] of Object.entries(paths))
    element(id).querySelector(`path.${name}`)?.setAttribute("d", path);
  setText(`${id}-ceiling`, most ? duration(ceiling) : "");
}

/**
 * @param {number[]} values NaN leaves a gap
 * @param {number} ceiling
 */
function line(values, ceiling) {
  const points = values.map((value, i) => {
    if (Number.isNaN(value)) return "";
    const point = `${x(i)} ${(100 - (100 * value) / ceiling).toFixed(1)}`;
    return values[i - 1] >= 0 ? `L${point}` : `M${point}h0`; // h0 makes a lone point a dot
  });
  return points.join("");
}

/** @param {number} bin */
function x(bin) {
  return ((100 * (bin + 0.5)) / BINS).toFixed(2);
}
