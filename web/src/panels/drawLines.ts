import type { Range } from "../api";
import type { Scale } from "../plot/axes";
import { dot, type Path, pen, stroke } from "../plot/strokes";
import { ink } from "../theme";
import type { Line } from "./traces";

export interface Drawn extends Line {
  colour: string;
  /** Whether it was replaced, or a later lap follows it. */
  earlier: boolean;
  path: Path;
  smooth?: Path;
}

const PIXELS_FOR_A_DOT = 10;
const MARK = 4;

export function drawLines(context: CanvasRenderingContext2D, x: Scale, y: Scale, lines: Drawn[]) {
  const [left, right] = x.range() as Range;
  for (const { colour, earlier, path, smooth } of lines.toSorted(
    (a, b) => +b.earlier - +a.earlier,
  )) {
    const alpha = earlier ? 0.55 : lines.length > 1 ? 0.85 : 1;
    const reach = Math.min(x(path.xs.at(-1) ?? 0), right) - Math.max(x(path.xs[0] ?? 0), left);
    const sparse = (path.xs.length - 1) * PIXELS_FOR_A_DOT <= reach;
    context.setLineDash(earlier ? [4, 3] : []);
    const dense = 4 * path.xs.length > right - left;
    pen(context, ink(colour), dense ? 1 : 1.4, smooth ? alpha / 4 : alpha);
    stroke(context, x, y, path);
    for (let i = sparse ? 0 : path.xs.length - 1; i < path.xs.length; i++) {
      dot(context, x(path.xs[i] ?? 0), y(path.ys[i] ?? 0), 2);
    }
    pen(context, ink(colour), 1.6, alpha);
    if (smooth) stroke(context, x, y, smooth);
  }
  context.setLineDash([]);
  markNonFinite(
    context,
    x,
    y,
    lines.filter((line) => !line.replaced),
  );
}

/** A pale column, with a cross for NaN and an arrow towards an infinity. */
function markNonFinite(context: CanvasRenderingContext2D, x: Scale, y: Scale, lines: Drawn[]) {
  const [bottom, top] = y.range() as Range;
  const [columns, marks] = [new Path2D(), new Path2D()];
  for (const { spans } of lines) {
    let marked = Number.NEGATIVE_INFINITY;
    spans.forEach(({ nonFinite, odd, last }, i) => {
      if (!nonFinite) return;
      const [at, next] = [x(odd[0]), spans[i + 1]];
      const goesOn = !Number.isFinite(last[1]) && next && !Number.isFinite(next.first[1]);
      columns.rect(at - 1, top, (goesOn ? x(next.first[0]) - at : 0) + 2, bottom - top);
      if (at - marked < 3 * MARK) return;
      marked = at;
      const [tip, base] = odd[1] < 0 ? [bottom, bottom - 2 * MARK] : [top, top + 2 * MARK];
      const spread = Number.isNaN(odd[1]) ? MARK : 0;
      for (const side of [-1, 1]) {
        marks.moveTo(at - side * spread, tip);
        marks.lineTo(at + side * MARK, base);
      }
    });
  }
  pen(context, ink("--bad"), 1.5, 0.14);
  context.fill(columns);
  context.globalAlpha = 1;
  context.stroke(marks);
}
