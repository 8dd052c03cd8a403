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
const cursor = new Store<{ axis: AxisName; at: number } | undefined>(undefined);

export function useTimeline() {
  const address = useAddress();
  const axis: AxisName = address.text("x") === "time" ? "time" : "step";
  const [smoothing = 0] = address.numbers("smooth") ?? [];
  return {
    axis,
    /** The full name of the scalar that is drawn across in place of the step. */
    against: axis === "step" ? address.text("against") : undefined,
    /** Whether a line chart shows the mean of its chains in place of each. */
    banded: address.text("mean") === "chains",
    window: address.range("zoom"),
    smoothing: Math.min(Math.max(smoothing, 0), 0.999),
  };
}

/** The range of an axis that has these places, when it is not zoomed. */
export function axisRangeOf(places: number[]): Range {
  const [low, high] = extent(places) ?? [0, 0];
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
const RESETTABLE = ["zoom", "crop", "box", "only", "more"];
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
  const [from, to] = window ?? half;

  function zoom(from?: number, to?: number): void {
    const whole = to !== undefined && (from ?? 0) < to;
    setHalf(whole ? [] : [from, to]);
    adjust({ zoom: whole ? [from ?? 0, to] : null });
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
