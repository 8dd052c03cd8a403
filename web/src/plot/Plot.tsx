import { createContext } from "preact";
import { useContext, useLayoutEffect, useRef, useState } from "preact/hooks";
import type { Range } from "../api";
import { useStore } from "../store";
import { theme } from "../theme";
import type { Axis } from "./axes";
import type { Sheet } from "./csv";
import type { Figure } from "./figure";
import { frameOf, paint } from "./frame";
import { type Place, useGestures } from "./gestures";

export type { Draw } from "./frame";
export type Point = [x: number, y: number];

/** What a download is made from. */
export interface Downloadable extends Figure {
  /** Its numbers, for a CSV file. */
  sheet(): Sheet | Promise<Sheet>;
}

/** Tells the panel around a plot how to get its chart as it then is, and when it has gone. */
export const OfferChart = createContext<(latest?: { current: Downloadable }) => void>(() => {});

interface Props extends Downloadable {
  label: string;
  busy?: boolean;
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

  const frame = frameOf(props, width, height);
  const { left, top, wide, tall, x, y, xTicks, yTicks } = frame;

  const [latest, offer] = [useRef(props), useContext(OfferChart)];
  latest.current = props;
  useLayoutEffect(() => {
    offer(latest);
    return () => offer(undefined);
  }, []);

  useLayoutEffect(() => {
    const context = canvas.current?.getContext("2d");
    if (!context || !width) return;
    context.canvas.width = Math.round(width * devicePixelRatio);
    context.canvas.height = Math.round(height * devicePixelRatio);
    context.scale(devicePixelRatio, devicePixelRatio);
    paint(context, frame, draw);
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
