import { useEffect, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import uPlot from "uplot";
import { chainColour } from "../chains";
import * as format from "../format";
import type { Picture } from "./Panel";
import { nearest, points, type Span, type Trace, traces } from "./traces";

const HEIGHT = 190;
const FONT = "11px system-ui, sans-serif";
const WHOLE_STEPS = Array.from({ length: 19 }, (_, e) => [1, 2, 5].map((m) => m * 10 ** e)).flat();
const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumFractionDigits: 3 });

// Functions, which the chart calls at each redraw, so that it follows the colour scheme.
const colour = (name: string) => () => getComputedStyle(document.body).getPropertyValue(name);

export function LineChart({ head, cells }: Picture) {
  const host = useRef<HTMLDivElement>(null);
  const chart = useRef<uPlot>(null);
  const [hover, setHover] = useState<number | null>(null);
  const lines = useMemo(() => traces(cells), [cells]);
  const drawn = useRef(lines);
  drawn.current = lines;
  const identity = lines.map((line) => `${line.chain},${line.attempt}`).join(" ");

  useLayoutEffect(() => {
    const element = host.current;
    if (!element || !identity) return;
    const plot = new uPlot(options(element.clientWidth, drawn, setHover), [], element);
    chart.current = plot;
    const resizing = new ResizeObserver(() =>
      plot.setSize({ width: element.clientWidth, height: HEIGHT }),
    );
    resizing.observe(element);
    return () => {
      resizing.disconnect();
      plot.destroy();
      chart.current = null;
    };
  }, [identity]);

  useLayoutEffect(() => chart.current?.setData(uPlot.join(lines.map(points))), [lines]);

  useEffect(() => {
    const scheme = matchMedia("(prefers-color-scheme: dark)");
    const redraw = () => chart.current?.redraw();
    scheme.addEventListener("change", redraw);
    return () => scheme.removeEventListener("change", redraw);
  }, []);

  const spans = lines.flatMap((line) => line.spans);
  const total = (field: "count" | "nonFinite") => spans.reduce((sum, s) => sum + s[field], 0);
  const latest = lines.filter((line, i) => lines[i + 1]?.chain !== line.chain);
  const step = hover ?? Math.max(...latest.map((line) => line.spans.at(-1)?.last ?? 0));
  return (
    <>
      <div class="plot" ref={host} />
      <ul class="legend">
        {latest.map((line) => (
          <li key={line.chain} title={`chain ${line.chain}`}>
            <i style={{ background: `var(${chainColour(line.chain)})` }} />
            {latest.length > 1 && <span class="quiet">{line.chain}:</span>}
            <span class="value">{reading(lines, line, hover)}</span>
          </li>
        ))}
      </ul>
      <p class="note">
        step {format.count(step)} · <span class="rows">{format.plural(total("count"), "row")}</span>
        {spans.some((span) => span.count > 1) &&
          ` · min and max of each ${head.width > 1 ? `${format.count(head.width)} steps` : "step"}`}
        {lines.length > latest.length && " · earlier attempts dashed"}
        {total("nonFinite") > 0 && (
          <span class="bad"> · {format.count(total("nonFinite"))} not finite</span>
        )}
      </p>
    </>
  );
}

function reading(lines: Trace[], line: Trace, hover: number | null): string {
  if (hover === null) return format.number(line.spans.at(-1)?.final ?? Number.NaN);
  const begun = lines.findLast((l) => l.chain === line.chain && (l.spans[0]?.first ?? 0) <= hover);
  const span: Span | undefined = nearest(begun ?? line, hover);
  if (!span) return "";
  if (!(span.low < span.high)) return format.number(span.final, 6);
  return `${format.number(span.low, 3)} to ${format.number(span.high, 3)}`;
}

function options(
  width: number,
  drawn: { current: Trace[] },
  onHover: (step: number | null) => void,
): uPlot.Options {
  const axis = {
    font: FONT,
    stroke: colour("--quiet"),
    grid: { stroke: colour("--grid"), width: 1 },
    ticks: { show: false },
  };
  const series = drawn.current.map(
    ({ chain }, i, all): uPlot.Series => ({
      stroke: colour(chainColour(chain)),
      width: 1,
      dash: all[i + 1]?.chain === chain ? [3, 3] : undefined,
      points: { size: 4, space: 12, fill: colour(chainColour(chain)) },
    }),
  );
  return {
    width,
    height: HEIGHT,
    padding: [8, 16, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false, y: false }, points: { show: false } },
    scales: { x: { time: false, range: (_, a, b) => (b - a < 1 ? [a - 1, a + 1] : [a, b]) } },
    series: [{}, ...series],
    axes: [
      { ...axis, size: 24, incrs: WHOLE_STEPS, values: (_, xs) => xs.map(compact.format) },
      { ...axis, size: 52, values: (_, ys) => ys.map((y) => format.number(y, 6)) },
    ],
    hooks: {
      setCursor: [
        ({ cursor: { idx }, data }) => onHover(idx == null ? null : Math.round(data[0][idx] ?? 0)),
      ],
      draw: [(plot) => markNonFinite(plot, drawn.current)],
    },
  };
}

function markNonFinite(plot: uPlot, lines: Trace[]): void {
  const { ctx, bbox } = plot;
  const unit = devicePixelRatio;
  ctx.fillStyle = colour("--bad")();
  for (const span of lines.flatMap((line) => line.spans)) {
    if (!span.nonFinite) continue;
    ctx.fillRect(plot.valToPos(span.last, "x", true) - unit, bbox.top, 2 * unit, 8 * unit);
  }
}
