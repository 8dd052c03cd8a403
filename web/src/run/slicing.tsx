// Which plane of a tensor the address asks for, and the controls that change it.

import { type Address, adjust } from "../address";
import type { Box, Pooling } from "../api";
import {
  type Axes,
  axisName,
  type Entry,
  imageAxes,
  longAxes,
  matrixAxes,
  sizeOf,
  unravel,
} from "../leaves";
import { Choice, NumberField } from "../parts/controls";

interface Slicing extends Axes {
  index: number[];
  box?: Box;
  pooling: Pooling;
}

/** Along each side of an image in a grid. */
export const GRID_CELLS = 64;

export function boxIn(address: Address, name: string): Box | undefined {
  const box = address.indices(name);
  return box?.length === 4 ? (box as Box) : undefined;
}

export const elementOf = (address: Address, entry: Entry) =>
  Math.max(Math.min(address.indices("element")?.[0] ?? 0, sizeOf(entry) - 1), 0);

export function slicingOf(address: Address, entry: Entry): { slicing: Slicing; asImage: boolean } {
  const [down = -1, across = -1] = address.indices("axes") ?? [];
  const chosen = down !== across && down in entry.shape && across in entry.shape;
  // A difference has a sign, which an image cannot show.
  const image = chosen || address.whole("versus") !== undefined ? undefined : imageAxes(entry);
  const axes = chosen ? { down, across } : (image ?? heatmapAxes(entry));
  const asked = address.indices("index") ?? unravel(elementOf(address, entry), entry.shape);
  const index = entry.shape.map((size, axis) => Math.min(asked[axis] ?? 0, size - 1));
  const pooling = image || address.text("pool") === "mean" ? "mean" : "extreme";
  return {
    slicing: { ...axes, index, box: boxIn(address, "box"), pooling },
    asImage: !!image,
  };
}

function heatmapAxes(entry: Entry): Axes {
  const { down, across } = imageAxes(entry) ?? matrixAxes(entry);
  return { down, across };
}

const MOST_CHOICES = 2000;

interface PositionProps {
  entry: Entry;
  axis: number;
  label: string;
  text?: string;
  value: number;
  onValue(at: number): void;
}

/** Chooses a position along one axis of a leaf: by its label, or else by its number. */
export function PositionField({ entry, axis, onValue, ...field }: PositionProps) {
  const { name = "", labels } = entry.dims?.[axis] ?? {};
  if (labels && labels.length <= MOST_CHOICES) {
    const options = labels.map((label, at) => [at, label] as const);
    return <Choice {...field} label={name} {...{ options }} onValue={(at) => onValue(+at)} />;
  }
  const max = (entry.shape[axis] ?? 1) - 1;
  return (
    <>
      <NumberField {...field} min={0} max={max} onValue={(at) => onValue(at ?? 0)} />
      {labels && <bdi class="quiet">{labels[field.value]}</bdi>}
    </>
  );
}

interface Props {
  entry: Entry;
  slicing: Slicing;
  asImage: boolean;
  reduced: boolean;
}

export function Slicer({ entry, slicing, asImage, reduced }: Props) {
  const { down = 0, across, channel, index, box, pooling } = slicing;
  const axes = longAxes(entry);
  const options = axes.map(
    (axis) => [axis, `${axisName(entry, axis)} (${entry.shape[axis]})`] as const,
  );
  const show = (...axes: number[]) => adjust({ axes, box: null });
  return (
    <div class="controls">
      {imageAxes(entry) && (
        <button
          type="button"
          aria-pressed={asImage}
          onClick={() =>
            asImage ? show(down, across) : adjust({ axes: null, versus: null, box: null })
          }
        >
          Image
        </button>
      )}
      {axes.length > 2 && !asImage && (
        <>
          <Choice
            label="Down"
            value={down}
            options={options}
            onValue={(to) => show(+to, +to === across ? down : across)}
          />
          <Choice
            label="Across"
            value={across}
            options={options}
            onValue={(to) => show(+to === down ? across : down, +to)}
          />
        </>
      )}
      {axes
        .filter((axis) => ![slicing.down, across, channel].includes(axis))
        .map((axis) => (
          <PositionField
            key={axis}
            label={`Index on ${axisName(entry, axis)}`}
            {...{ entry, axis }}
            value={index[axis] ?? 0}
            onValue={(at) => adjust({ index: index.with(axis, at) })}
          />
        ))}
      {reduced && !asImage && (
        <Choice
          label="Each cell shows"
          value={pooling}
          options={[
            ["extreme", "the value furthest from 0"],
            ["mean", "the mean"],
          ]}
          onValue={(pool) => adjust({ pool: pool === "mean" ? pool : null })}
        />
      )}
      {box && (
        <button type="button" onClick={() => adjust({ box: null })}>
          Show all elements
        </button>
      )}
    </div>
  );
}
