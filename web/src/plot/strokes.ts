// Lines and dots on a plot's canvas.

import type { Scale } from "./axes";
import type { Canvas } from "./svg";

export function dot(context: Canvas, x: number, y: number, radius: number): void {
  context.beginPath();
  context.arc(x, y, radius, 0, 2 * Math.PI);
  context.fill();
}

export interface Path {
  xs: number[];
  ys: number[];
}

const FARTHEST_PIXEL = 1e6;

/** Broken wherever a value has no place on the scale. A point that stands alone is a dot. */
export function stroke(context: Canvas, x: Scale, y: Scale, { xs, ys }: Path): void {
  const lone: [number, number][] = [];
  context.beginPath();
  let length = 0;
  let [right, down] = [0, 0];
  for (let i = 0; i <= xs.length; i++) {
    const height = y(ys[i] ?? Number.NaN);
    if (Number.isFinite(height)) {
      right = x(xs[i] ?? 0);
      down = Math.max(-FARTHEST_PIXEL, Math.min(height, FARTHEST_PIXEL));
      if (length++) context.lineTo(right, down);
      else context.moveTo(right, down);
    } else {
      if (length === 1) lone.push([right, down]);
      length = 0;
    }
  }
  context.lineJoin = "bevel";
  context.stroke();
  for (const point of lone) dot(context, ...point, 1.5);
}

const BAND_ALPHA = 0.18;

/** Broken where an edge is not finite. Below a logarithmic scale's reach, it goes to the floor. */
export function band(
  context: Canvas,
  x: Scale,
  y: Scale,
  colour: string,
  xs: number[],
  lows: number[],
  highs: number[],
): void {
  context.beginPath();
  const height = (value = 0) =>
    Number.isFinite(y(value))
      ? Math.max(-FARTHEST_PIXEL, Math.min(y(value), FARTHEST_PIXEL))
      : FARTHEST_PIXEL;
  let start = 0;
  for (let end = 0; end <= xs.length; end++) {
    if (Number.isFinite(lows[end]) && Number.isFinite(highs[end])) continue;
    const [left, top] = [x(xs[start] ?? 0), height(highs[start])];
    if (end - start === 1) context.rect(left - 2, top, 4, height(lows[start]) - top);
    context.moveTo(left, top);
    for (let i = start; i < end; i++) context.lineTo(x(xs[i] ?? 0), height(highs[i]));
    for (let i = end - 1; i >= start; i--) context.lineTo(x(xs[i] ?? 0), height(lows[i]));
    start = end + 1;
  }
  pen(context, colour, 1, BAND_ALPHA);
  context.fill();
}

export function pen(context: Canvas, colour: string, width = 1, alpha = 1): void {
  Object.assign(context, {
    strokeStyle: colour,
    fillStyle: colour,
    lineWidth: width,
    globalAlpha: alpha,
  });
}
