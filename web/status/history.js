/** @import { Series } from "./series.js" */

export const RECENT_MS = 60_000;
export const KEPT_MS = 300_000;
const LONGEST_GAP_MS = 70_000; // a hidden tab is woken once a minute
const STARTED = "process_start_time_seconds";
const COUNTER = /^duplex_\w+_(total|bucket|sum|count)$/;
const OWN_LABELS = ["le", "kind", "stage", "cause", "code", "status", "pool", "process", "of"];

/** By how much the counters rose between readings. Each replica of a cluster may come, go or restart on its own. */
export class History {
  /** @type {number | undefined} when a reading last showed that counters had begun again */
  restartedAt;
  /** @type {{from: number, at: number, rises: Series[]}[]} */
  #steps = [];
  /** @type {Series[]} */
  #last = [];
  #lastAt = -Infinity;

  /**
   * @param {Series[]} reading
   * @param {number} at in ms
   */
  add(reading, at) {
    const before = new Map(this.#last.map((each) => [identity(each), each.value]));
    const known = new Set(this.#last.map(source));
    const restarted = new Set(
      reading.filter((each) => beganAgain(each, before.get(identity(each)))).map(source),
    );
    if (restarted.size) this.restartedAt = at;
    // A series with labels appears only once it has counted something, so in a known source it rose from 0.
    const rises = reading
      .filter((each) => COUNTER.test(each.name) && known.has(source(each)))
      .map((each) => {
        const from = restarted.has(source(each)) ? 0 : (before.get(identity(each)) ?? 0);
        return { ...each, value: each.value - from };
      });
    this.#steps = this.#steps.filter((step) => step.at > at - KEPT_MS && step.at <= at);
    if (at - this.#lastAt <= LONGEST_GAP_MS) this.#steps.push({ from: this.#lastAt, at, rises });
    this.#last = reading;
    this.#lastAt = at;
  }

  /**
   * @param {number} from
   * @param {number} to
   * @returns {Series[]} the rises that were read after `from` and up to `to`, which are to be summed
   */
  between(from, to) {
    return this.#within(from, to).flatMap(({ rises }) => rises);
  }

  /**
   * @param {number} from
   * @param {number} to
   * @returns {number} the ms over which those rises were measured, which is 0 until there are two readings
   */
  measured(from, to) {
    return this.#within(from, to).reduce((sum, step) => sum + step.at - step.from, 0);
  }

  /**
   * @param {number} from
   * @param {number} to
   */
  #within(from, to) {
    return this.#steps.filter(({ at }) => at > from && at <= to);
  }
}

/**
 * @param {Series} series
 * @param {number | undefined} before
 */
function beganAgain({ name, value }, before) {
  if (before === undefined) return false;
  return name === STARTED ? value !== before : COUNTER.test(name) && value < before;
}

/** @param {Series} series */
function identity({ name, labels }) {
  return JSON.stringify([name, labels]);
}

/** @param {Series} series */
function source({ labels }) {
  return JSON.stringify(Object.entries(labels).filter(([label]) => !OWN_LABELS.includes(label)));
}
