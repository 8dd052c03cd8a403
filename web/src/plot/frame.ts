// Where a plot's axes lie in the room that it has, and the painting of it all.

import type { Range } from "../api";
import { ink } from "../theme";
import { type Axis, type Scale, scaleOf, ticksOf } from "./axes";
import type { Canvas } from "./svg";

export type Draw = (context: Canvas, x: Scale, y: Scale) => void;

export interface Drawing {
  x: Axis;
  y: Axis;
  /** The canvas is painted anew only when this is another function. */
  draw: Draw;
  /** Width over height, where the picture must keep its shape. */
  aspect?: number;
}

export const FONT = "11px system-ui, sans-serif";
const CHARACTER = 6.6;
const LETTER = 7.6;
const MARGIN = { top: 8, right: 14, bottom: 22 };
const TICK_GAP = { x: 85, y: 42 };

export function frameOf(drawing: Drawing, width: number, height: number) {
  const { aspect } = drawing;
  const { top } = MARGIN;
  let tall = Math.max(height - top - MARGIN.bottom, 1);
  const yTicks = ticksOf(drawing.y, Math.max(tall / TICK_GAP.y, 3));
  const letter = drawing.y.labelAt ? LETTER : CHARACTER;
  const left = Math.ceil(10 + letter * Math.max(5, ...yTicks.map(({ label }) => label.length)));
  let wide = Math.max(width - left - MARGIN.right, 1);
  if (aspect)
    [wide, tall] = [
      Math.min(wide, Math.round(tall * aspect)),
      Math.min(tall, Math.round(wide / aspect)),
    ];
  const xTicks = ticksOf(drawing.x, Math.max(wide / TICK_GAP.x, 2));
  const x = scaleOf(drawing.x, [left, left + wide]);
  const y = scaleOf(drawing.y, [top + tall, top]);
  return { left, top, wide, tall, x, y, xTicks, yTicks };
}

type Frame = ReturnType<typeof frameOf>;

export function paint(context: Canvas, frame: Frame, draw: Draw): void {
  const { left, top, wide, tall, x, y } = frame;
  drawAxes(context, frame);
  context.beginPath();
  context.rect(left - 3, top - 3, wide + 6, tall + 6); // room for the dots at the ends
  context.clip();
  draw(context, x, y);
}

function drawAxes(context: Canvas, { x, y, xTicks: across, yTicks: up }: Frame) {
  const [[left, right], [bottom, top]] = [x.range(), y.range()] as [Range, Range];
  context.fillStyle = ink("--grid");
  for (const { at } of across) context.fillRect(Math.floor(x(at)), top, 1, bottom - top);
  for (const { at } of up) context.fillRect(left, Math.floor(y(at)), right - left, 1);
  context.font = FONT;
  context.fillStyle = ink("--quiet");
  context.textBaseline = "middle";
  context.textAlign = "right";
  for (const { at, label } of up) context.fillText(label, left - 7, y(at));
  context.textAlign = "center";
  let taken = Number.NEGATIVE_INFINITY;
  for (const { at, label } of across) {
    const half = context.measureText(label).width / 2;
    const middle = Math.min(x(at), right + MARGIN.right - half);
    if (middle - half < taken + 6) continue;
    context.fillText(label, middle, bottom + 13);
    taken = middle + half;
  }
}
