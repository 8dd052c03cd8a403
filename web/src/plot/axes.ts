// Scales, and the ticks and labels along them.

import { type ScaleContinuousNumeric, scaleLinear, scaleLog } from "d3-scale";
import type { Range } from "../api";
import * as format from "../format";

export type Scale = ScaleContinuousNumeric<number, number>;

export interface Axis {
  /** Left to right, or bottom to top. */
  range: Range;
  /** A `whole` axis counts steps. An `index` axis counts cells, and marks their middles. */
  kind?: "value" | "log" | "whole" | "index" | "time";
  /** What it measures. Only a downloaded figure has room for that. */
  title?: string;
  /** For an `index` axis, in place of its numbers. */
  names?: string[];
  /** For an `index` axis that may be long: the label of a cell that gets a tick. */
  labelAt?(at: number): string;
  /** How many letters such a label keeps at each of its ends. */
  labelEnd?: number;
}

export interface Tick {
  at: number;
  label: string;
}

const LARGEST = Number.MAX_VALUE / 4;
/** Below this, the gap between two ticks has no inverse, and d3 throws. */
const NARROWEST = 1e-300;
const LABELS_FOR_A_TICK = 3;
const LABEL_END = 7;
const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumFractionDigits: 3 });

export const scaleOf = ({ range, kind }: Axis, pixels: Range): Scale =>
  (kind === "log" ? scaleLog() : scaleLinear()).domain(range).range(pixels);

/** The least and the greatest of the finite values, or of the positive ones for a log scale. */
export function extent(values: Iterable<number>, log = false): Range | undefined {
  let low = Number.POSITIVE_INFINITY;
  let high = Number.NEGATIVE_INFINITY;
  for (const value of values) {
    if (!Number.isFinite(value) || (log && value <= 0)) continue;
    if (value < low) low = value;
    if (value > high) high = value;
  }
  return low <= high ? [low, high] : undefined;
}

/** With room at both ends, and never empty or too wide to subtract. */
export function padded(range: Range | undefined, log = false, share = 0.05): Range {
  if (!range) return log ? [1, 10] : [0, 1];
  const [low, high] = range.map((end) => Math.max(-LARGEST, Math.min(end, LARGEST))) as Range;
  if (log) {
    const factor = high > low ? Math.exp(share * (Math.log(high) - Math.log(low))) : 2;
    return [Math.max(low / factor, Number.MIN_VALUE), Math.min(high * factor, LARGEST)];
  }
  const size = Math.max(Math.abs(low), Math.abs(high));
  const room = high > low ? Math.max(share * (high - low), size * 1e-14) : size / 10 || 1;
  return [low - room, high + room];
}

export function ticksOf(
  { range, kind, names, labelAt, labelEnd = LABEL_END }: Axis,
  count: number,
): Tick[] {
  if (names) return names.map((label, at) => ({ at: at + 0.5, label }));
  const [low, high] = range.toSorted((a, b) => a - b) as Range;
  if (labelAt) return labelledTicks(low, high, count, labelAt, labelEnd);
  if (kind === "log" && high / low >= 10) {
    const scale = scaleLog().domain(range);
    const label = scale.tickFormat(count, ((at: number) => format.number(at, 3)) as never);
    return scale.ticks(count).flatMap((at) => (label(at) ? [{ at, label: label(at) }] : []));
  }
  const counts = kind === "whole" || kind === "index";
  const places = (kind === "time" ? timeTicks : linearTicks)(low, high, count).filter(
    (at) => !counts || (Number.isInteger(at) && (kind === "whole" || at < high)),
  );
  const gap = (places[1] ?? high) - (places[0] ?? low);
  const size = Math.max(Math.abs(low), Math.abs(high));
  const digits = Math.min(Math.max(Math.ceil(Math.log10(size / gap)) + 2, 3), 16);
  function label(at: number): string {
    if (kind === "time")
      return format.clock(at, Math.min(Math.max(0, Math.ceil(-Math.log10(gap))), 6));
    if (counts) return gap >= 1000 && digits <= 4 ? compact.format(at) : format.count(at);
    return format.number(at, digits);
  }
  return places.map((at) => ({ at: kind === "index" ? at + 0.5 : at, label: label(at) }));
}

/** Labels cannot be interpolated, so there are as many as there is room for. */
function labelledTicks(
  low: number,
  high: number,
  count: number,
  labelAt: (at: number) => string,
  end: number,
) {
  const stride = Math.ceil((high - low) / (LABELS_FOR_A_TICK * count));
  return Array.from({ length: Math.ceil((high - low) / stride) }, (_, i) => {
    const letters = [...labelAt(low + i * stride)];
    // Labels often begin alike, so a long one keeps both its ends.
    if (letters.length > 2 * end + 1) letters.splice(end, letters.length - 2 * end, "…");
    return { at: low + i * stride + 0.5, label: letters.join("") };
  });
}

const linearTicks = (low: number, high: number, count: number) =>
  high - low < NARROWEST ? [] : scaleLinear().domain([low, high]).ticks(count);

/** In whole minutes or hours, once there are several. */
function timeTicks(low: number, high: number, count: number): number[] {
  const unit = [3600, 60].find((seconds) => high - low >= 2 * seconds) ?? 1;
  return linearTicks(low / unit, high / unit, count).map((at) => at * unit);
}
