// A tensor at one step: as an image, a heatmap, bars, or a grid of images.

import { useCallback, useMemo, useState } from "preact/hooks";
import { type Address, linkTo } from "../address";
import type { Box, Plane, PlaneHead, Range } from "../api";
import { chainColour } from "../chains";
import type { Picture } from "../data/cells";
import { type Topic, usePictures } from "../data/hooks";
import * as format from "../format";
import { type Entry, isComplex, subscript, tickLabels } from "../leaves";
import { extent, padded } from "../plot/axes";
import {
  canvasOf,
  heatPixels,
  imagePixels,
  imageRange,
  isUsual,
  PHASES,
  rampFor,
  stretchText,
} from "../plot/colours";
import type { Sheet } from "../plot/csv";
import { type Draw, Plot, type Point } from "../plot/Plot";
import { pen } from "../plot/strokes";
import { ink } from "../theme";
import { Blank } from "./Panel";
import { ColourBar, RepeatField, splitPooled, useRepeat, useSharedRamp } from "./tensors";

interface PlaneChartProps {
  entry: Entry;
  plane: Plane;
  picture: Picture<PlaneHead>;
  busy: boolean;
  asImage: boolean;
  onBox(box?: Box): void;
  onPick?(index: number[]): void;
}

/** One row of a tensor: an image, a heatmap, or bars if it has a single axis. */
export function PlaneChart({
  entry,
  plane,
  picture,
  busy,
  asImage,
  onBox,
  onPick,
}: PlaneChartProps) {
  const { head } = picture;
  const [top, bottom, left, right] = head.box;
  const [[down, across], [height, width, channels]] = [head.group, head.shape];
  const flat = plane.down == null;
  const [point, setPoint] = useState<Point>();

  const { values, places } = useMemo(
    () => splitPooled(picture.cells[0]?.subarray(1) ?? new Float64Array(), head.placed),
    [picture],
  );
  const isImage = asImage || channels > 1;
  const own = useMemo(() => {
    if (flat || isImage) return undefined;
    const signed = head.versus !== null && !(isComplex(entry) && plane.part === "modulus");
    return plane.part === "phase" ? PHASES : rampFor(values, signed);
  }, [values, isImage]);
  const ramp = useSharedRamp(entry.id, own);
  const odd = useMemo(() => !values.every(Number.isFinite), [values]);
  const greys = useMemo(() => isImage && imageRange(values, entry.dtype), [values, isImage]);
  const image = useMemo(() => {
    if (flat) return undefined;
    const pixels = greys ? imagePixels(values, channels, greys) : heatPixels(values, ramp);
    return canvasOf(pixels, width);
  }, [values, isImage, ramp]);

  const draw = useCallback<Draw>(
    (context, x, y) => {
      const [x0, x1, y0, y1] = [x(left), x(left + width * across), y(top), y(top + height * down)];
      context.imageSmoothingEnabled = false;
      if (image) return context.drawImage(image, x0, y0, x1 - x0, y1 - y0);
      const [bar, [floor, ceiling]] = [(x1 - x0) / width, y.range() as Range];
      const [sound, bad, gap] = [
        ink(chainColour(plane.chain)),
        ink("--bad"),
        bar > 4 ? bar / 10 : 0,
      ];
      values.forEach((value, i) => {
        const finite = Number.isFinite(value);
        const [from, to] = finite ? [y(0), y(value)] : [floor, ceiling];
        pen(context, finite ? sound : bad, 1, finite ? 1 : 0.4);
        context.fillRect(x0 + i * bar + gap, from, Math.max(bar - 2 * gap, 1), to - from || -1);
      });
    },
    [values, image],
  );

  /** The cell under a point, and the element that it shows, or else the one under the point. */
  function locate([x, y]: Point) {
    let [row, column] = [flat ? 0 : Math.floor(y - top), Math.floor(x - left)];
    const corner = [row - (row % down), column - (column % across)] as const;
    const cell = (corner[0] / down) * width + corner[1] / across;
    const place = places?.[cell];
    if (place !== undefined)
      [row, column] = [corner[0] + Math.floor(place / across), corner[1] + (place % across)];
    const index = entry.shape.map((_, axis) => plane.index?.[axis] ?? 0);
    if (plane.down != null) index[plane.down] = top + row;
    index[plane.across] = left + column;
    return { index, cell, corner };
  }

  function reading(point: Point): string {
    const { index, cell, corner } = locate(point);
    const shown = [...values.subarray(cell * channels, (cell + 1) * channels)];
    const named: (number | string)[] = index.map((at, axis) => (axis === plane.channel ? ":" : at));
    if (places || down * across === 1) {
      const text = shown.map((value) => format.exact(value, entry.dtype)).join(", ");
      return `${subscript(entry, named)} = ${text}`;
    }
    const slice = (from: number, size: number, end: number) =>
      `${from}:${Math.min(from + size, end)}`;
    if (plane.down != null) named[plane.down] = slice(top + corner[0], down, bottom);
    named[plane.across] = slice(left + corner[1], across, right);
    return `mean of ${subscript(entry, named)} = ${shown.map((v) => format.number(v)).join(", ")}`;
  }

  function sheet(): Sheet {
    const pooled = !places && down * across > 1;
    const rows = Array.from(values, (value, at) => {
      const cell = Math.floor(at / channels);
      const { index } = locate([
        left + (cell % width) * across,
        top + Math.floor(cell / width) * down,
      ]);
      if (plane.channel != null) index[plane.channel] = at % channels;
      return [head.step, subscript(entry, index), value];
    });
    const heading = pooled ? `mean of ${down} × ${across} elements from` : "element";
    return [
      ["step", heading, head.versus === null ? "value" : `minus step ${head.versus}`],
      ...rows,
    ];
  }

  function zoom(x?: Range, y: Range = [top, bottom]): void {
    const whole = ([from, to]: Range): Range => [
      Math.max(Math.floor(from), 0),
      Math.max(Math.ceil(to), 1),
    ];
    onBox(x && [...whole(y), ...whole(x)]);
  }

  const bars = flat ? padded(extent([0, ...values])) : undefined;
  const group = flat ? format.count(across) : `${down} × ${across}`;
  return (
    <>
      <div class="heatmap">
        <Plot
          label={`${entry.title} at one step`}
          x={{ range: [left, right], kind: "index", labelAt: tickLabels(entry, plane.across) }}
          y={
            bars
              ? { range: bars }
              : { range: [bottom, top], kind: "index", labelAt: tickLabels(entry, plane.down ?? 0) }
          }
          {...{ draw, busy, ramp, sheet }}
          aspect={asImage ? (right - left) / (bottom - top) : undefined}
          cursor={point?.[0]}
          zoomsBothWays={!flat}
          onPoint={setPoint}
          onPick={(point) => onPick?.(locate(point).index)}
          onZoom={zoom}
        />
        {ramp && <ColourBar ramp={ramp} />}
      </div>
      <p class="note">
        <RepeatField head={head} />
        <span class="value">
          step {format.count(head.step)}
          {head.versus !== null && ` minus step ${format.count(head.versus)}`}
          {point && ` · ${reading(point)}`}
        </span>
        {!point && sliceOf(entry, plane)}
        {!point && greys && !isUsual(greys, entry.dtype) && stretchText(greys)}
        {down * across > 1 && ` · ${plane.pooling ?? "extreme"} of each ${group}; drag to zoom`}
        {odd && <span class="bad"> · {flat ? "red" : "pink"} is not finite</span>}
      </p>
    </>
  );
}

function sliceOf(entry: Entry, { down, across, channel, index }: Plane): string {
  const { shape } = entry;
  const shown = (axis: number) => [down, across, channel].includes(axis);
  if (shape.every((size, axis) => size === 1 || shown(axis))) return "";
  return ` · slice ${subscript(
    entry,
    shape.map((_, axis) => (shown(axis) ? ":" : (index?.[axis] ?? 0))),
  )}`;
}

interface ImageGridProps extends Topic<Plane> {
  entry: Entry;
  /** The view of the image with this index. */
  viewOf(index: number[]): Address;
}

/** A batch of images, on one scale from black to white. */
export function ImageGrid({ feed, subject, entry, viewOf }: ImageGridProps) {
  const { pictures, problem, busy } = usePictures<PlaneHead>([
    { feed, subject: { ...subject, repeat: useRepeat() } },
  ]);
  const [picture] = pictures;
  const { images, range, odd } = useMemo(() => {
    const values = picture?.cells[0]?.subarray(1);
    if (!picture || !values) return {};
    const { planes, shape } = picture.head;
    const [size, range] = [values.length / planes, imageRange(values, entry.dtype)];
    const images = Array.from({ length: planes }, (_, i) => {
      const pixels = imagePixels(values.subarray(i * size, (i + 1) * size), shape[2], range);
      return canvasOf(pixels, shape[1]).toDataURL();
    });
    return { images, range, odd: !values.every(Number.isFinite) };
  }, [picture]);

  if (!picture || !images) return <Blank {...{ problem, busy }} />;
  const { batch = 0, down, across, channel, index = [] } = subject;
  const axis = batch ?? 0;
  const [first, total] = [index[axis] ?? 0, entry.shape[axis] ?? 0];
  const [height, width] = picture.head.shape;
  const columns = Math.min(
    Math.ceil(Math.sqrt((1.7 * images.length * height) / width)),
    images.length,
  );
  const indexOf = (i: number) =>
    entry.shape.map((_, at) => (at === axis ? first + i : (index[at] ?? 0)));
  const sliced = (at: number) => [down, across, channel].includes(at);
  return (
    <>
      <div class="images" aria-busy={busy} style={{ "--columns": columns }}>
        {images.map((source, i) => {
          const name = subscript(
            entry,
            indexOf(i).map((place, at) => (sliced(at) ? ":" : place)),
          );
          return (
            <a key={i} title={name} {...linkTo(viewOf(indexOf(i)))}>
              <img src={source} alt={`${entry.title}${name}`} />
            </a>
          );
        })}
      </div>
      <p class="note">
        <RepeatField head={picture.head} />
        <span class="value">step {format.count(picture.head.step)}</span>
        {images.length < total
          ? ` · images ${first} to ${first + images.length - 1} of ${format.count(total)}`
          : ` · ${format.plural(total, "image")}`}
        {range && !isUsual(range, entry.dtype) && stretchText(range)}
        {odd && <span class="bad"> · pink is not finite</span>}
      </p>
    </>
  );
}
