import { useMemo, useState } from "preact/hooks";
import { adjust, useAddress } from "../address";
import type { ChainRanges } from "../api";
import { chainAt, countChains, positionOf } from "../chains";
import { useTimeline } from "../panels/timeline";
import { Choice } from "./Choice";
import { NumberField } from "./NumberField";

const SMOOTHINGS = [0, 0.3, 0.6, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999];

export function Search({ label, placeholder = label }: { label: string; placeholder?: string }) {
  return (
    <input
      type="search"
      aria-label={label}
      placeholder={placeholder}
      maxLength={500}
      value={useAddress().text("q") ?? ""}
      onInput={({ currentTarget }) => adjust({ q: currentTarget.value, offset: null })}
    />
  );
}

/** The fields of the address that narrow or lengthen what the page shows. */
const RESETTABLE = ["zoom", "crop", "box", "only", "more"];
/** Sets the name of a scalar apart from the axes "step" and "time". */
const SCALAR = "scalar ";

interface Props {
  /** Of each series. The slider has those of the one with most. */
  chains: ChainRanges[];
  /** The full names of those that can be the x axis. */
  scalars?: string[];
}

/** The settings that all charts over time share. */
export function Toolbar({ chains, scalars = [] }: Props) {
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
