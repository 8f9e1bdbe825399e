// Prometheus's text format, and sums over it. A label that is not asked for is summed over.

const LINE = /^([a-zA-Z_:][\w:]*)(?:\{(.*)\})? +(\S+)/;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;

/** @typedef {{name: string, labels: Record<string, string>, value: number}} Series */

/**
 * @param {string} text
 * @returns {Series[]} without the lines that cannot be read
 */
export function parse(text) {
  return text.split("\n").flatMap((line) => {
    const [, name, labelText = "", number] = LINE.exec(line) ?? [];
    const value = Number(number);
    if (!Number.isFinite(value)) return [];
    const labels = [...labelText.matchAll(LABEL)].map(([, label, escaped]) => [
      label,
      escaped.replace(/\\(.)/g, (_, character) => (character === "n" ? "\n" : character)),
    ]);
    return [{ name, labels: Object.fromEntries(labels), value }];
  });
}

/**
 * @param {Series[]} series
 * @param {string} name
 */
export function valuesOf(series, name) {
  return series.filter((each) => each.name === name).map(({ value }) => value);
}

/**
 * @param {Series[]} series
 * @param {string} name
 */
export function total(series, name) {
  return valuesOf(series, name).reduce((sum, value) => sum + value, 0);
}

/**
 * @param {Series[]} series
 * @param {string} prefix of their names
 * @param {string} label
 * @returns {Map<string, Series[]>} by the label's value
 */
export function split(series, prefix, label) {
  const groups = new Map();
  for (const each of series) {
    const value = each.labels[label];
    if (!each.name.startsWith(prefix) || value === undefined) continue;
    if (!groups.has(value)) groups.set(value, []);
    groups.get(value).push(each);
  }
  return groups;
}

/**
 * @param {Series[]} series
 * @param {string} histogram
 * @returns {number} NaN if it is empty
 */
export function mean(series, histogram) {
  return total(series, `${histogram}_sum`) / total(series, `${histogram}_count`);
}

/**
 * Interpolated within a bucket, as Prometheus does it.
 *
 * @param {Series[]} series
 * @param {string} histogram
 * @param {number} share above 0, and at most 1
 * @returns {{value: number, beyond: boolean}} NaN if it is empty. `beyond` the last bound, the value is that bound
 */
export function quantile(series, histogram, share) {
  const name = `${histogram}_bucket`;
  const buckets = [...split(series, name, "le")]
    .map(([bound, group]) => ({
      bound: bound === "+Inf" ? Infinity : Number(bound),
      count: total(group, name),
    }))
    .sort((a, b) => a.bound - b.bound);
  const rank = share * (buckets.at(-1)?.count ?? 0);
  if (!rank) return { value: NaN, beyond: false };
  const index = buckets.findIndex(({ count }) => count >= rank);
  const [low, high] = [buckets[index - 1] ?? { bound: 0, count: 0 }, buckets[index]];
  if (high.bound === Infinity) return { value: low.bound, beyond: true };
  const part = (rank - low.count) / (high.count - low.count);
  return { value: low.bound + part * (high.bound - low.bound), beyond: false };
}
