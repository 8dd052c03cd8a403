// Heatmaps over time: one column for each cell, from its bin's start to the next cell's.

import type { Range } from "../api";
import { extent, padded, type Scale } from "../plot/axes";

const VALUES_FROM = 2;

export interface Columns {
  /** Where each column starts, and where the last ends. */
  edges: number[];
  steps: number[];
  values: Float64Array[];
}

export function columnsOf(cells: Float64Array[], width: number): Columns {
  const sorted = cells.toSorted((a, b) => (a[0] ?? 0) - (b[0] ?? 0));
  const steps = sorted.map((cell) => cell[1] ?? 0);
  const starts = sorted.map(([bin = 0]) => bin * width);
  const [first = 0, last = 0] = [steps[0], steps.at(-1)];
  const gap = steps.length > 1 ? (last - first) / (steps.length - 1) : 1;
  return {
    edges: [...starts, Math.max((starts.at(-1) ?? 0) + gap, last + 1)],
    steps,
    values: sorted.map((cell) => cell.subarray(VALUES_FROM)),
  };
}

export function columnAt({ edges, values }: Columns, step: number): number | undefined {
  const at = edges.findLastIndex((edge) => edge <= step);
  return at >= 0 && at < values.length ? at : undefined;
}

/** The columns side by side, row after row. */
export function sideBySide(columns: ArrayLike<number>[]): Float64Array {
  const height = columns[0]?.length ?? 0;
  const values = new Float64Array(columns.length * height);
  columns.forEach((column, x) => {
    for (let y = 0; y < height; y++) values[y * columns.length + x] = column[y] ?? 0;
  });
  return values;
}

export function drawColumns(
  context: CanvasRenderingContext2D,
  x: Scale,
  [top, bottom]: Range,
  image: HTMLCanvasElement,
  edges: number[],
): void {
  const [left, right] = x.range() as Range;
  const pixel = (step = 0) =>
    Math.round(Math.min(Math.max(x(step), left), right) * devicePixelRatio);
  context.imageSmoothingEnabled = false;
  for (let i = 0; i < image.width; i++) {
    const [from, to] = [pixel(edges[i]), pixel(edges[i + 1])].map(
      (at) => at / devicePixelRatio,
    ) as Range;
    if (to > from)
      context.drawImage(image, i, 0, 1, image.height, from, top, to - from, bottom - top);
  }
}

export const rangeOfHistograms = (histograms: Float64Array[]): Range =>
  padded(extent(histograms.flatMap(([low = 0, high = 0]) => [low, high])), false, 0.01);

/** A histogram's counts, moved into `bins` equal bins of `range`, as shares of the fullest. */
export function rebinned(histogram: Float64Array, [from, to]: Range, bins: number): Float64Array {
  const [low = Number.NaN, high = Number.NaN, ...counts] = histogram;
  const shares = new Float64Array(bins);
  if (!Number.isFinite(low) || !Number.isFinite(high)) return shares.fill(Number.NaN);
  const place = (value: number) => (bins * (value / 2 - from / 2)) / (to / 2 - from / 2);
  const [start, width] = [place(low), (place(high) - place(low)) / counts.length];
  counts.forEach((count, i) => {
    const [a, b] = [start + i * width, start + (i + 1) * width];
    for (let bin = Math.max(Math.floor(a), 0); bin <= Math.min(b, bins - 1); bin++) {
      const overlap = b > a ? (Math.min(b, bin + 1) - Math.max(a, bin)) / (b - a) : 1;
      shares[bin] = (shares[bin] ?? 0) + count * overlap;
    }
  });
  const fullest = Math.max(...shares) || 1;
  return shares.map((count) => count / fullest);
}
