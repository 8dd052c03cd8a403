// What all charts over time share: their axis, zoom, smoothing and cursor, and the toolbar.

import { useMemo, useState } from "preact/hooks";
import { adjust, useAddress } from "../address";
import type { ChainRanges, Range } from "../api";
import { chainAt, countChains, positionOf } from "../chains";
import { Choice, NumberField } from "../parts/controls";
import { extent } from "../plot/axes";
import { Store, useStore } from "../store";

export type AxisName = "step" | "time";

export const BINS = { card: 512, wide: 1024 };

const NARROWEST = { step: 4, time: 1e-3 };
/** A window that ends here reaches to the last row, wherever that is. The server knows it too. */
export const OPEN_END = 2 ** 63;
const cursor = new Store<{ axis: AxisName; at: number } | undefined>(undefined);

export function useTimeline() {
  const address = useAddress();
  const axis: AxisName = address.text("x") === "time" ? "time" : "step";
  const [smoothing = 0] = address.numbers("smooth") ?? [];
  const [from, to] = address.numbers("zoom") ?? [];
  const open: Range | undefined =
    from !== undefined && to === undefined ? [from, OPEN_END] : undefined;
  return {
    axis,
    /** The full name of the scalar that is drawn across in place of the step. */
    against: axis === "step" ? address.text("against") : undefined,
    /** Whether a line chart shows the mean of its chains in place of each. */
    banded: address.text("mean") === "chains",
    window: address.range("zoom") ?? open,
    smoothing: Math.min(Math.max(smoothing, 0), 0.999),
  };
}

/** The range of an axis that has these places, in a zoom or without one. */
export function axisRangeOf(places: number[], window?: Range): Range {
  const [low, high] = extent(places) ?? [0, 0];
  if (window && window[1] < OPEN_END) return window;
  if (window) return [window[0], high > window[0] ? high : window[0] + 1];
  return low < high ? [low, high] : [low - 1, high + 1];
}

export function zoomTo(axis: AxisName, range?: Range): void {
  if (!range) {
    adjust({ zoom: null });
    return;
  }
  const room = Math.max(0, NARROWEST[axis] - (range[1] - range[0])) / 2;
  const unit = axis === "step" ? 1 : 1e4;
  const ends = [Math.floor((range[0] - room) * unit), Math.ceil((range[1] + room) * unit)];
  adjust({ x: axis === "time" ? axis : null, zoom: ends.map((end) => end / unit) });
}

export function useCursor(axis: AxisName): number | undefined {
  const shared = useStore(cursor);
  return shared?.axis === axis ? shared.at : undefined;
}

export function pointAt(axis: AxisName, at: number | undefined): void {
  cursor.set(at === undefined ? at : { axis, at: axis === "step" ? Math.round(at) : at });
}

const SMOOTHINGS = [0, 0.3, 0.6, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999];

/** The fields of the address that narrow or lengthen what the page shows. */
const RESETTABLE = ["zoom", "crop", "box", "only", "more", "at", "sort", "from"];
/** Sets the name of a scalar apart from the axes "step" and "time". */
const SCALAR = "scalar ";

interface ToolbarProps {
  /** Of each series. The slider has those of the one with most. */
  chains: ChainRanges[];
  /** The full names of those that can be the x axis. */
  scalars?: string[];
}

/** The settings that all charts over time share. */
export function Toolbar({ chains, scalars = [] }: ToolbarProps) {
  const { axis, against, banded, window, smoothing } = useTimeline();
  const address = useAddress();
  const chain = address.whole("chain");
  const ranges = chains.reduce((a, b) => (countChains(b) > countChains(a) ? b : a), []);
  const position = positionOf(ranges, chain);
  const [half, setHalf] = useState<(number | undefined)[]>([]);
  const [from, end] = window ?? half;
  const to = end === OPEN_END ? undefined : end;

  function zoom(from?: number, to?: number): void {
    const backwards = to !== undefined && to <= (from ?? 0);
    setHalf(backwards ? [from, to] : []);
    adjust({ zoom: backwards ? null : to === undefined ? from : [from ?? 0, to] });
  }

  function reset(): void {
    setHalf([]);
    adjust(Object.fromEntries(RESETTABLE.map((name) => [name, null])));
  }

  function chooseAxis(chosen: string): void {
    const x = chosen === "time" ? chosen : null;
    adjust({ x, against: chosen.startsWith(SCALAR) ? chosen.slice(SCALAR.length) : null });
    if ((x ?? "step") !== axis) zoom();
  }

  // A large model has thousands of scalars.
  const axisChoice = useMemo(() => {
    const names = against && !scalars.includes(against) ? [against, ...scalars] : scalars;
    return (
      <Choice
        label="Axis"
        value={against ? SCALAR + against : axis}
        options={[
          ["step", "step"],
          ["time", "time"],
          ...names.map((name) => [SCALAR + name, name] as const),
        ]}
        onValue={chooseAxis}
      />
    );
  }, [axis, against, scalars]);

  return (
    <div class="controls">
      {axisChoice}
      <span class="field">
        <NumberField
          label="Zoom from"
          text={against ? "Steps" : "Zoom"}
          fractions
          value={from}
          onValue={(at) => zoom(at, to)}
        />
        <NumberField
          label="Zoom to"
          text="to"
          fractions
          value={to}
          onValue={(at) => zoom(from, at)}
        />
        <button
          type="button"
          title="Undo every zoom, show every line, and shorten every list"
          disabled={!RESETTABLE.some((name) => address.text(name)) && (from ?? to) === undefined}
          onClick={reset}
        >
          Reset
        </button>
      </span>
      <label class="field">
        Smoothing
        <input
          type="range"
          aria-label="Smoothing"
          aria-valuetext={String(smoothing)}
          max={SMOOTHINGS.length - 1}
          value={SMOOTHINGS.findIndex((weight) => weight >= smoothing)}
          onInput={({ currentTarget }) =>
            adjust({ smooth: SMOOTHINGS[currentTarget.valueAsNumber] || null })
          }
        />
        <span class="reading">{smoothing || "off"}</span>
      </label>
      {countChains(ranges) > 1 && (
        <label class="field">
          Chain
          <input
            type="range"
            aria-label="Chain"
            aria-valuetext={String(chainAt(ranges, position))}
            max={countChains(ranges) - 1}
            value={position}
            onInput={({ currentTarget }) =>
              adjust({ chain: chainAt(ranges, currentTarget.valueAsNumber) })
            }
          />
          <span class="reading">{chainAt(ranges, position)}</span>
        </label>
      )}
      {countChains(ranges) > 1 && (
        <button
          type="button"
          title="Draw the mean of all chains, with a band from the least to the greatest"
          aria-pressed={banded}
          onClick={() => adjust({ mean: banded ? null : "chains" })}
        >
          Mean
        </button>
      )}
    </div>
  );
}
