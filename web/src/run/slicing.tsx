// Which plane of a tensor the address asks for, and the controls that change it.

import { type Address, adjust } from "../address";
import type { Box, Pooling } from "../api";
import { type Axes, type Entry, imageAxes, longAxes, matrixAxes, sizeOf, unravel } from "../leaves";
import { Choice } from "../parts/Choice";
import { NumberField } from "../parts/NumberField";

export interface Slicing extends Axes {
  index: number[];
  box?: Box;
  pooling: Pooling;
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
  const box = address.indices("box");
  const pooling = image || address.text("pool") === "mean" ? "mean" : "extreme";
  return {
    slicing: { ...axes, index, box: box?.length === 4 ? (box as Box) : undefined, pooling },
    asImage: !!image,
  };
}

function heatmapAxes(entry: Entry): Axes {
  const { down, across } = imageAxes(entry) ?? matrixAxes(entry);
  return { down, across };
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
  const options = axes.map((axis) => [axis, `axis ${axis} (${entry.shape[axis]})`] as const);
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
          <NumberField
            key={axis}
            label={`Index on axis ${axis}`}
            min={0}
            max={(entry.shape[axis] ?? 1) - 1}
            value={index[axis]}
            onValue={(at) => adjust({ index: index.with(axis, at ?? 0) })}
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
