import { useCallback, useMemo, useState } from "preact/hooks";
import type { Box, Plane, PlaneHead, Range } from "../api";
import { chainColour } from "../chains";
import * as format from "../format";
import { type Entry, isComplex, subscript, tickLabels } from "../leaves";
import type { Picture } from "../live/cells";
import { extent, padded } from "../plot/axes";
import { ColourBar } from "../plot/ColourBar";
import { canvasOf, heatPixels, imagePixels, imageRange, PHASES, rampFor } from "../plot/colours";
import { type Draw, Plot, type Point } from "../plot/Plot";
import { pen } from "../plot/strokes";
import { ink } from "../theme";
import { unplaced } from "./groups";
import { RepeatField } from "./Repeat";
import { useSharedRamp } from "./sharedRange";

interface Props {
  entry: Entry;
  plane: Plane;
  picture: Picture<PlaneHead>;
  busy: boolean;
  asImage: boolean;
  onBox(box?: Box): void;
  onPick?(index: number[]): void;
}

/** One row of a tensor: an image, a heatmap, or bars if it has a single axis. */
export function PlaneChart({ entry, plane, picture, busy, asImage, onBox, onPick }: Props) {
  const { head } = picture;
  const [top, bottom, left, right] = head.box;
  const [[down, across], [height, width, channels]] = [head.group, head.shape];
  const flat = plane.down == null;
  const [point, setPoint] = useState<Point>();

  const { values, places } = useMemo(
    () => unplaced(picture.cells[0]?.subarray(1) ?? new Float64Array(), head.placed),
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
  const image = useMemo(() => {
    if (flat) return undefined;
    const pixels = isImage
      ? imagePixels(values, channels, imageRange(values, entry.dtype))
      : heatPixels(values, ramp);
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
          {...{ draw, busy }}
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
