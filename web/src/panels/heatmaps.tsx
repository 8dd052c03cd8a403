// A tensor against its step: every element, or how their values are spread.

import { useCallback, useMemo, useState } from "preact/hooks";
import { useKeyedAddress } from "../address";
import type { Histogram, HistogramHead, Range, Sweep, SweepHead } from "../api";
import { type Topic, usePictures } from "../data/hooks";
import * as format from "../format";
import { type Entry, sizeOf, subscript, tickLabels, unravel } from "../leaves";
import { type Axis, extent, padded, type Scale } from "../plot/axes";
import { canvasOf, heatPixels, PHASES, type Ramp, rampFor } from "../plot/colours";
import type { Sheet } from "../plot/csv";
import { type Draw, Plot, type Point } from "../plot/Plot";
import type { Canvas } from "../plot/svg";
import { Blank } from "./Panel";
import { ColourBar, RepeatField, splitPooled, useRepeat, useSharedRamp } from "./tensors";
import { axisRangeOf, pointAt, useCursor, useTimeline, zoomTo } from "./timeline";

interface Props<S extends Sweep | Histogram> extends Topic<S> {
  /** Names it in the address. */
  id: string;
  entry: Entry;
  mark?: number;
  onPick?(step: number, element?: number): void;
}

type TilesHead = SweepHead | HistogramHead;

const HISTOGRAM_ROWS = 96;

function useColumns<H extends TilesHead>({ feed, subject }: Topic<Sweep | Histogram>) {
  const timeline = useTimeline();
  const window = timeline.axis === "step" ? timeline.window : undefined;
  const asked = { ...subject, window, repeat: useRepeat() };
  const { pictures, ...status } = usePictures<H>([{ feed, subject: asked }]);
  const [picture] = pictures;
  const columns = useMemo(
    () => columnsOf(picture?.cells ?? [], picture?.head.width ?? 1),
    [picture],
  );
  const head = columns.values.length ? picture?.head : undefined;
  return { head, columns, window, status: { ...status, zoomed: !!window } };
}

export function SweepChart({ id, feed, subject, entry, mark, onPick }: Props<Sweep>) {
  const [crop, setCrop] = useKeyedAddress("crop", id);
  const elements = crop.indices("value") && crop.range("value");
  const found = useColumns<SweepHead>({ feed, subject: { ...subject, elements } });
  const { head, columns } = found;
  const { values, own } = useMemo(() => {
    const values = sideBySide(
      columns.values.map((each) => splitPooled(each, !!head?.placed).values),
    );
    return { values, own: subject.part === "phase" ? PHASES : rampFor(values) };
  }, [columns]);
  const ramp = useSharedRamp(entry.id, own);
  const image = useMemo(
    () => head && canvasOf(heatPixels(values, ramp), columns.values.length),
    [values, ramp],
  );

  if (!head || !image) return <Blank {...found.status} />;
  const {
    group,
    placed,
    elements: [start, stop],
  } = head;
  const nameOf = (element: number) => subscript(entry, unravel(element, entry.shape));

  /** The cell at a height, and the element that it shows, or else the one at that height. */
  function locate(column: Float64Array, y: number) {
    const row = Math.floor((y - start) / group);
    const cell = placed ? column.subarray(2 * row, 2 * row + 2) : column.subarray(row, row + 1);
    const { values, places } = splitPooled(cell, placed);
    const first = start + row * group;
    const element = places ? first + (places[0] ?? 0) : Math.floor(y);
    return { first, element, value: values[0] ?? Number.NaN };
  }

  return (
    <Heatmap
      {...{ ...found, head, image, ramp, mark }}
      label={`${entry.title} over time`}
      y={{ range: [stop, start], kind: "index", labelAt: tickLabels(entry), title: "element" }}
      sheet={() => [
        ["step", group > 1 && !placed ? `mean of ${group} elements from` : "element", "value"],
        ...columns.values.flatMap((column, at) =>
          Array.from({ length: image.height }, (_, row) => {
            const { element, value } = locate(column, start + row * group);
            return [columns.steps[at], nameOf(element), value];
          }),
        ),
      ]}
      ends={[start, start + group * image.height]}
      note={group > 1 ? ` · ${subject.pooling ?? "extreme"} of each ${format.count(group)}` : ""}
      read={(column, y) => {
        const { first, element, value } = locate(column, y);
        return placed || group === 1
          ? `${nameOf(element)} = ${format.exact(value, entry.dtype)}`
          : `mean of ${nameOf(first)} to ${nameOf(Math.min(first + group, stop) - 1)} = ${format.number(value)}`;
      }}
      onPick={(step, column, y) => onPick?.(step, locate(column, y).element)}
      onZoom={(y) =>
        setCrop(y && [Math.max(Math.floor(y[0]), 0), Math.min(Math.ceil(y[1]), sizeOf(entry))])
      }
    />
  );
}

export function HistogramChart({ id, feed, subject, entry, mark, onPick }: Props<Histogram>) {
  const [crop, setCrop] = useKeyedAddress("crop", id);
  const chosen = crop.range("value");
  const found = useColumns<HistogramHead>({ feed, subject });
  const { head, columns } = found;
  const { range, image } = useMemo(() => {
    const range = chosen ?? rangeOfHistograms(columns.values);
    const shares = columns.values.map((each) => rebinned(each, range, HISTOGRAM_ROWS).reverse());
    // The root lets thin tails show. Where nothing lies, the plot stays clear.
    const values = sideBySide(shares).map(Math.sqrt);
    const pixels = heatPixels(values);
    values.forEach((value, i) => {
      if (value === 0) pixels[4 * i + 3] = 0;
    });
    return { range, image: head && canvasOf(pixels, shares.length) };
  }, [columns, chosen?.join()]);

  if (!head || !image) return <Blank {...found.status} />;
  return (
    <Heatmap
      {...{ ...found, head, image, mark }}
      label={`Histogram of ${entry.title} over time`}
      y={{ range, title: entry.title }}
      sheet={() => [
        ["step", "from", "to", "count"],
        ...columns.values.flatMap(([low = 0, high = 0, ...counts], at) => {
          const edge = (bin: number) => low + bin * (high / counts.length - low / counts.length);
          return counts.map((count, bin) => [columns.steps[at], edge(bin), edge(bin + 1), count]);
        }),
      ]}
      ends={[range[1], range[0]]}
      note=" · brighter is denser"
      read={([low = 0, high = 0, ...counts], y) => {
        if (Number.isNaN(low)) return "nothing finite";
        const width = high / counts.length - low / counts.length;
        const bin = Math.floor((y - low) / width);
        const ends = bin in counts ? [low + bin * width, low + (bin + 1) * width] : [low, high];
        const count = counts[bin] ?? counts.reduce((a, b) => a + b);
        return `${format.count(count)} from ${ends.map((end) => format.number(end, 3)).join(" to ")}`;
      }}
      onPick={(step) => onPick?.(step)}
      onZoom={setCrop}
    />
  );
}

interface HeatmapProps {
  label: string;
  head: Pick<TilesHead, "repeats" | "skips" | "width">;
  columns: Columns;
  window?: Range;
  status: { busy: boolean };
  image: HTMLCanvasElement;
  ramp?: Ramp;
  y: Axis;
  /** Where the image's top and bottom lie on that axis. */
  ends: Range;
  note: string;
  mark?: number;
  sheet(): Sheet;
  read(column: Float64Array, y: number): string;
  onPick(step: number, column: Float64Array, y: number): void;
  onZoom(y?: Range): void;
}

export function Heatmap(props: HeatmapProps) {
  const { head, columns, image, ramp, ends, window } = props;
  const { axis, against } = useTimeline();
  const { edges, steps, values } = columns;
  const cursor = useCursor("step");
  const [point, setPoint] = useState<Point>();
  const draw = useCallback<Draw>(
    (context, x, y) => drawColumns(context, x, ends.map(y) as Range, image, edges),
    [image],
  );
  const odd = useMemo(() => values.some((column) => !column.every(Number.isFinite)), [values]);
  const place = point?.[0] ?? cursor;
  const at = place === undefined ? undefined : columnAt(columns, place);
  const column = values[at ?? -1];
  const stepAt = (x: number) => steps[columnAt(columns, x) ?? -1] ?? Math.floor(x);
  const step = place === undefined ? steps.at(-1) : steps[at ?? -1];
  return (
    <>
      <div class="heatmap">
        <Plot
          label={props.label}
          x={{
            range: axisRangeOf(edges.length ? [edges[0] ?? 0, edges.at(-1) ?? 1] : [0, 1], window),
            kind: "whole",
            title: "step",
          }}
          {...{ y: props.y, mark: props.mark, busy: props.status.busy, draw, ramp }}
          sheet={props.sheet}
          cursor={point?.[0] ?? cursor}
          zoomsBothWays
          onPoint={(point) => {
            setPoint(point);
            pointAt("step", point && stepAt(point[0]));
          }}
          onPick={([x, y]) => {
            const column = values[columnAt(columns, x) ?? -1];
            if (column) props.onPick(stepAt(x), column, y);
          }}
          onZoom={(x, y) => {
            zoomTo("step", x);
            if (y || !x) props.onZoom(y);
          }}
        />
        {ramp && <ColourBar ramp={ramp} />}
      </div>
      <p class="note">
        <RepeatField head={head} />
        <span class="value">
          {step === undefined ? "no row here" : `step ${format.count(step)}`}
          {point && column && ` · ${props.read(column, point[1])}`}
        </span>
        {!point && head.skips && ` · last row of each ${format.plural(head.width, "step")}`}
        {!point && props.note}
        {(axis === "time" || against) && (
          <span class="warn"> · against the step, not {against ?? "time"}</span>
        )}
        {odd && <span class="bad"> · pink is not finite</span>}
      </p>
    </>
  );
}

const VALUES_FROM = 2;

interface Columns {
  /** Where each column starts, and where the last ends. */
  edges: number[];
  steps: number[];
  values: Float64Array[];
}

function columnsOf(cells: Float64Array[], width: number): Columns {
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

function columnAt({ edges, values }: Columns, step: number): number | undefined {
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

function drawColumns(
  context: Canvas,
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

const rangeOfHistograms = (histograms: Float64Array[]): Range =>
  padded(extent(histograms.flatMap(([low = 0, high = 0]) => [low, high])), false, 0.01);

/** A histogram's counts, moved into `bins` equal bins of `range`, as shares of the fullest. */
function rebinned(histogram: Float64Array, [from, to]: Range, bins: number): Float64Array {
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
