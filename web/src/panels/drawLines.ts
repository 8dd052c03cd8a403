import type { Range } from "../api";
import type { Scale } from "../plot/axes";
import { band, dot, type Path, pen, stroke } from "../plot/strokes";
import type { Canvas } from "../plot/svg";
import { ink } from "../theme";
import type { Placing } from "./placing";
import { bandOf, type Family, type Line, moved, pathOf, within } from "./traces";

/** How the splits of one chain differ, in their order. Short dashes are for replaced rows. */
export const STROKES: [name: string, dash: number[]][] = [
  ["solid", []],
  ["dotted", [1, 4]],
  ["in long dashes", [12, 5]],
  ["in dashes and dots", [9, 4, 1, 4]],
];

interface Drawn extends Line {
  dash: number[];
  colour: string;
  placing: Placing;
  path: Path;
  smooth?: Path;
  /** The lower and the upper edge of its error. */
  edges?: Path[];
}

/** A family's lines, cut to the `window` of steps or seconds. */
export function drawnOf(
  { lines, smoothed, errors, colour, split = 0, across }: Family,
  window: Range,
): Drawn[] {
  const shown = (path: Path) =>
    across ? moved(within(path, window), across.placing) : within(path, window);
  return lines.map((line) => {
    const [smooth, error] = [smoothed, errors].map((all) =>
      all.find(({ key }) => key === line.key),
    );
    return {
      ...line,
      colour,
      dash: STROKES[split % STROKES.length]?.[1] ?? [],
      placing: across?.placing ?? ((at) => at),
      path: shown(pathOf(line)),
      smooth: smooth && shown(pathOf(smooth)),
      edges: error && !line.replaced ? bandOf(line, error).map(shown) : undefined,
    };
  });
}

const PIXELS_FOR_A_DOT = 10;
const MARK = 4;

export function drawLines(context: Canvas, x: Scale, y: Scale, lines: Drawn[], compared?: boolean) {
  const [left, right] = x.range() as Range;
  for (const { colour, edges: [low, high] = [] } of lines) {
    if (low && high) band(context, x, y, ink(colour), low.xs, low.ys, high.ys);
  }
  for (const { colour, dash, replaced, path, smooth } of lines.toSorted(
    (a, b) => +b.replaced - +a.replaced,
  )) {
    const alpha = replaced ? 0.55 : lines.length > 1 ? 0.85 : 1;
    const reach = Math.min(x(path.xs.at(-1) ?? 0), right) - Math.max(x(path.xs[0] ?? 0), left);
    const sparse = (path.xs.length - 1) * PIXELS_FOR_A_DOT <= Math.abs(reach);
    context.setLineDash(replaced ? [4, 3] : dash);
    const dense = 4 * path.xs.length > right - left;
    pen(context, ink(colour), dash.length ? 2 : dense ? 1 : 1.4, smooth ? alpha / 4 : alpha);
    stroke(context, x, y, path);
    for (let i = sparse ? 0 : path.xs.length - 1; i < path.xs.length; i++) {
      dot(context, x(path.xs[i] ?? 0), y(path.ys[i] ?? 0), 2);
    }
    pen(context, ink(colour), 1.6, alpha);
    if (smooth) stroke(context, x, y, smooth);
  }
  context.setLineDash([]);
  const current = lines.filter((line) => !line.replaced);
  const odd = current.map((line) => ({ colour: line.colour, nonFinite: nonFiniteSpansOf(line) }));
  markNonFinite(context, x, y, odd, compared);
}

/** A value that is not finite, and how far such values go on from it. */
export type NonFiniteSpan = [from: number, to: number, value: number];

const nonFiniteSpansOf = ({ spans, placing }: Drawn) =>
  spans.flatMap(({ nonFinite, odd, last }, i): NonFiniteSpan[] => {
    if (!nonFinite) return [];
    const next = spans[i + 1];
    const continues = !Number.isFinite(last[1]) && next && !Number.isFinite(next.first[1]);
    return [[placing(odd[0]), placing(continues ? next.first[0] : odd[0]), odd[1]]];
  });

/**
 * A pale column, with a cross for NaN and an arrow towards an infinity. Where runs are `compared`
 * that would cover the sound ones, so each line gets only its first mark, in its own colour.
 */
export function markNonFinite(
  context: Canvas,
  x: Scale,
  y: Scale,
  lines: { colour: string; nonFinite: NonFiniteSpan[] }[],
  compared?: boolean,
) {
  const [bottom, top] = y.range() as Range;
  const [left] = x.range() as Range;
  const columns: Range[] = [];
  for (const { colour, nonFinite } of lines) {
    context.beginPath();
    let marked = Number.NEGATIVE_INFINITY;
    const first = nonFinite.find(([from]) => x(from) >= left);
    for (const [from, to, value] of compared ? (first ? [first] : []) : nonFinite) {
      const at = x(from);
      columns.push([at - 1, x(to) - at + 2]);
      if (Math.abs(at - marked) < 3 * MARK) continue;
      marked = at;
      const [tip, base] = value < 0 ? [bottom, bottom - 2 * MARK] : [top, top + 2 * MARK];
      const spread = Number.isNaN(value) ? MARK : 0;
      for (const side of [-1, 1]) {
        context.moveTo(at - side * spread, tip);
        context.lineTo(at + side * MARK, base);
      }
    }
    pen(context, ink(compared ? colour : "--bad"), compared ? 2 : 1.5);
    context.stroke();
  }
  pen(context, ink("--bad"), 1, 0.14);
  context.beginPath();
  for (const [from, width] of columns) context.rect(from, top, width, bottom - top);
  if (!compared) context.fill();
  context.globalAlpha = 1;
}
