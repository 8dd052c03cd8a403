// From a vector's or matrix's cells to the pixels of its heatmap.

import type { Head } from "../live/cells";

const VALUES_FROM = 2;

export interface Grid {
  width: number;
  height: number;
  /** The step that each column shows. */
  steps: number[];
  /** Row after row. */
  values: Float64Array;
  low: number;
  high: number;
  nonFinite: boolean;
}

export function grid(head: Head, cells: Float64Array[]): Grid {
  const layout = head.kind === "vector" ? overTime(cells) : latest(head, cells);
  let low = Number.POSITIVE_INFINITY;
  let high = Number.NEGATIVE_INFINITY;
  let nonFinite = false;
  for (const value of layout.values) {
    if (Number.isFinite(value)) {
      low = Math.min(low, value);
      high = Math.max(high, value);
    } else nonFinite = true;
  }
  return { ...layout, low, high, nonFinite };
}

function latest({ shape = [1, 1] }: Head, [cell = new Float64Array()]: Float64Array[]) {
  const [height, width] = shape;
  const steps: number[] = Array(width).fill(cell[1]);
  return { width, height, steps, values: cell.subarray(VALUES_FROM) };
}

/** A row's column reaches to the next row's, so that every=10 leaves no stripes. */
function overTime(cells: Float64Array[]) {
  const sorted = cells.toSorted((a, b) => (a[0] ?? 0) - (b[0] ?? 0));
  const columns: Float64Array[] = [];
  let span = 1;
  sorted.forEach((cell, i) => {
    const next = sorted[i + 1];
    if (next) span = (next[0] ?? 0) - (cell[0] ?? 0);
    for (let n = 0; n < span; n++) columns.push(cell);
  });
  const width = columns.length;
  const height = (sorted[0]?.length ?? VALUES_FROM) - VALUES_FROM;
  const values = new Float64Array(width * height);
  columns.forEach((cell, x) => {
    for (let y = 0; y < height; y++) values[y * width + x] = cell[VALUES_FROM + y] ?? 0;
  });
  return { width, height, steps: columns.map((cell) => cell[1] ?? 0), values };
}

/** Five stops of viridis. */
export const RAMP = [
  [68, 1, 84],
  [59, 82, 139],
  [33, 145, 140],
  [94, 201, 98],
  [253, 231, 37],
];
const NOT_FINITE = [255, 59, 48];

export function pixels({ values, low, high }: Grid): Uint8ClampedArray<ArrayBuffer> {
  const data = new Uint8ClampedArray(4 * values.length).fill(255);
  values.forEach((value, i) => {
    if (!Number.isFinite(value)) {
      data.set(NOT_FINITE, 4 * i);
      return;
    }
    // Halved, so that the range of two huge values does not overflow.
    const share = high > low ? (value / 2 - low / 2) / (high / 2 - low / 2) : 0.5;
    const place = share * (RAMP.length - 1);
    const stop = Math.min(Math.floor(place), RAMP.length - 2);
    for (let channel = 0; channel < 3; channel++) {
      const from = RAMP[stop]?.[channel] ?? 0;
      const to = RAMP[stop + 1]?.[channel] ?? 0;
      data[4 * i + channel] = from + (to - from) * (place - stop);
    }
  });
  return data;
}
