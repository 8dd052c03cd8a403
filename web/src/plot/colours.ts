// From values to the pixels of a heatmap or an image.

import { rgb } from "d3-color";
import { interpolateRgbBasisClosed } from "d3-interpolate";
import { interpolateRdBu, interpolateViridis } from "d3-scale-chromatic";
import type { Range } from "../api";
import * as format from "../format";
import { extent } from "./axes";

export interface Ramp {
  range: Range;
  colour(share: number): string;
}

const NOT_FINITE = [226, 120, 214, 255];
const SHADES = 256;

const diverging = (share: number) => interpolateRdBu(1 - share);
// Told apart by lightness and by blue against orange, which colour-blind readers can do too.
const cyclic = interpolateRgbBasisClosed(["#0a0a14", "#0060e0", "#ffffff", "#f07800"]);
export const PHASES: Ramp = { range: [-Math.PI, Math.PI], colour: cyclic };
export const SHARES: Ramp = { range: [0, 1], colour: interpolateViridis };

/** For a difference, or if any value is negative: blue below zero, and red above it. */
export function rampFor(values: Iterable<number>, centred = false): Ramp | undefined {
  const range = extent(values);
  if (!range) return undefined;
  const size = Math.max(-range[0], range[1]);
  return centred || range[0] < 0
    ? { range: [-size, size], colour: diverging }
    : { ...SHARES, range };
}

export const isDiverging = ({ colour }: Ramp) => colour === diverging;

const tables = new Map<Ramp["colour"], number[][]>();

function shadesOf({ colour }: Ramp): number[][] {
  const shades =
    tables.get(colour) ??
    Array.from({ length: SHADES }, (_, i) => {
      const { r, g, b } = rgb(colour(i / (SHADES - 1)));
      return [r, g, b, 255];
    });
  tables.set(colour, shades);
  return shades;
}

// Halved, so that the range of two huge values does not overflow.
const shareOf = (value: number, [low, high]: Range) =>
  high > low ? (value / 2 - low / 2) / (high / 2 - low / 2) : 0.5;

type Pixels = Uint8ClampedArray<ArrayBuffer>;

export function heatPixels(values: Float64Array, ramp: Ramp = SHARES): Pixels {
  const pixels = new Uint8ClampedArray(4 * values.length);
  const shades = shadesOf(ramp);
  values.forEach((value, i) => {
    const shade = shades[Math.round(shareOf(value, ramp.range) * (SHADES - 1))];
    pixels.set((Number.isFinite(value) && shade) || NOT_FINITE, 4 * i);
  });
  return pixels;
}

/** The values that are black and white: 0 and 255, 0 and 1, -1 and 1, or else the extremes. */
export function imageRange(values: Float64Array, dtype: string): Range {
  const [low, high] = extent(values) ?? [0, 1];
  if (dtype === "uint8") return [0, 255];
  return low >= -1 && high <= 1 ? [low < 0 ? -1 : 0, 1] : [low, high];
}

export const isUsual = ([black, white]: Range, dtype: string) =>
  black === 0 && white === (dtype === "uint8" ? 255 : 1);

/** For the note under a picture whose range is not the usual one. */
export const stretchText = ([black, white]: Range) =>
  ` · black is ${format.number(black)}, white is ${format.number(white)}`;

export function imagePixels(values: Float64Array, channels: number, range: Range): Pixels {
  const pixels = new Uint8ClampedArray((4 * values.length) / channels).fill(255);
  for (let i = 0; i < values.length / channels; i++) {
    for (let channel = 0; channel < Math.max(channels, 3); channel++) {
      const value = values[i * channels + (channels < 3 ? 0 : channel)] ?? 0;
      pixels[4 * i + channel] = 255 * shareOf(value, range);
      if (Number.isFinite(value)) continue;
      pixels.set(NOT_FINITE, 4 * i);
      break;
    }
  }
  return pixels;
}

export function canvasOf(pixels: Pixels, width: number): HTMLCanvasElement {
  const image = new ImageData(pixels, width);
  const canvas = Object.assign(document.createElement("canvas"), { width, height: image.height });
  canvas.getContext("2d")?.putImageData(image, 0, 0);
  return canvas;
}
