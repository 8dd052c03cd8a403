import { useLayoutEffect, useRef, useState } from "preact/hooks";
import type { Range } from "../api";
import { useStore } from "../store";
import { ink, theme } from "../theme";
import { type Axis, type Scale, scaleOf, type Tick, ticksOf } from "./axes";
import { type Place, useGestures } from "./gestures";

export type Draw = (context: CanvasRenderingContext2D, x: Scale, y: Scale) => void;
export type Point = [x: number, y: number];

interface Props {
  label: string;
  x: Axis;
  y: Axis;
  /** The canvas is painted anew only when this is another function. */
  draw: Draw;
  busy?: boolean;
  /** Width over height, where the picture must keep its shape. */
  aspect?: number;
  cursor?: number;
  mark?: number;
  /** Why there is nothing to see. */
  empty?: string | false;
  zoomsBothWays?: boolean;
  onPoint?(point: Point | undefined): void;
  onPick?(point: Point): void;
  /** Without arguments, it asks for everything again. */
  onZoom?(x?: Range, y?: Range): void;
}

const FONT = "11px system-ui, sans-serif";
const CHARACTER = 6.6;
const LETTER = 7.6;
const MARGIN = { top: 8, right: 14, bottom: 22 };
const TICK_GAP = { x: 85, y: 42 };
const KEY_STOPS = 100;
const KEYS = "Arrow keys move the cursor, plus and minus zoom, and 0 resets.";

function useSize() {
  const host = useRef<HTMLDivElement>(null);
  const [[width, height], setSize] = useState<Point>([0, 0]);
  useLayoutEffect(() => {
    const element = host.current as HTMLDivElement;
    const measure = () => setSize([element.clientWidth, element.clientHeight]);
    const observer = new ResizeObserver(measure);
    observer.observe(element);
    measure();
    return () => observer.disconnect();
  }, []);
  return { host, width, height };
}

/** Axes, gestures and a cursor around whatever `draw` paints. */
export function Plot(props: Props) {
  const { draw, aspect, onZoom } = props;
  const { host, width, height } = useSize();
  const canvas = useRef<HTMLCanvasElement>(null);
  const scheme = useStore(theme);

  const { top } = MARGIN;
  let tall = Math.max(height - top - MARGIN.bottom, 1);
  const yTicks = ticksOf(props.y, Math.max(tall / TICK_GAP.y, 3));
  const letter = props.y.labelAt ? LETTER : CHARACTER;
  const left = Math.ceil(10 + letter * Math.max(5, ...yTicks.map(({ label }) => label.length)));
  let wide = Math.max(width - left - MARGIN.right, 1);
  if (aspect)
    [wide, tall] = [
      Math.min(wide, Math.round(tall * aspect)),
      Math.min(tall, Math.round(wide / aspect)),
    ];
  const xTicks = ticksOf(props.x, Math.max(wide / TICK_GAP.x, 2));
  const x = scaleOf(props.x, [left, left + wide]);
  const y = scaleOf(props.y, [top + tall, top]);

  useLayoutEffect(() => {
    const context = canvas.current?.getContext("2d");
    if (!context || !width) return;
    context.canvas.width = Math.round(width * devicePixelRatio);
    context.canvas.height = Math.round(height * devicePixelRatio);
    context.scale(devicePixelRatio, devicePixelRatio);
    drawAxes(context, x, y, xTicks, yTicks);
    context.beginPath();
    context.rect(left - 3, top - 3, wide + 6, tall + 6); // room for the dots at the ends
    context.clip();
    draw(context, x, y);
  }, [draw, width, height, scheme, aspect, JSON.stringify([props.x, props.y, xTicks, yTicks])]);

  const at = ([right, down]: Place): Point => [
    x.invert(left + right * wide),
    y.invert(top + down * tall),
  ];
  const { handlers, selection } = useGestures({
    point: (place) => props.onPoint?.(place && at(place)),
    pick: (place) => props.onPick?.(at(place)),
    zoom:
      onZoom &&
      ((from, to, isTall) => {
        const [[x0, y0], [x1, y1]] = [at(from), at(to)];
        onZoom([x0, x1], isTall ? [Math.min(y0, y1), Math.max(y0, y1)] : undefined);
      }),
    reset: () => onZoom?.(),
    zoomsBothWays: props.zoomsBothWays ?? false,
    stride: [strideOf(props.x), strideOf(props.y)],
  });

  function rule(place: number | undefined, name: string) {
    const offset = place === undefined ? -1 : x(place) - left;
    return offset >= 0 && offset <= wide && <i class={name} style={{ left: `${offset}px` }} />;
  }

  return (
    <div class="plot" ref={host}>
      <canvas ref={canvas} />
      <div
        class="area"
        role="application"
        // biome-ignore lint/a11y/noNoninteractiveTabindex: it takes the keys that it names
        tabIndex={0}
        aria-label={onZoom ? `${props.label}. ${KEYS}` : props.label}
        aria-busy={props.busy ?? false}
        data-x={props.x.range.join(" ")}
        data-y={props.y.range.join(" ")}
        style={{ left: `${left}px`, top: `${top}px`, width: `${wide}px`, height: `${tall}px` }}
        {...handlers}
      >
        {props.empty && <p class="empty">{props.empty}</p>}
        {rule(props.mark, "mark")}
        {rule(props.cursor, "cursor")}
        {selection && <i class="selection" style={{ inset: insetOf(...selection) }} />}
      </div>
    </div>
  );
}

function strideOf({ range: [from, to], kind }: Axis): number {
  const counts = kind === "index" || kind === "whole";
  return 1 / (counts ? Math.min(Math.abs(to - from), KEY_STOPS) : KEY_STOPS);
}

const insetOf = ([x0, y0]: Place, [x1, y1]: Place) =>
  [y0, 1 - x1, 1 - y1, x0].map((share) => `${100 * share}%`).join(" ");

function drawAxes(
  context: CanvasRenderingContext2D,
  x: Scale,
  y: Scale,
  across: Tick[],
  up: Tick[],
) {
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
