import { useState } from "preact/hooks";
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

/** The settings that all charts over time share. `chains` are those of the series with most. */
export function Toolbar({ chains }: { chains: ChainRanges[] }) {
  const { axis, window, smoothing } = useTimeline();
  const chain = useAddress().whole("chain");
  const ranges = chains.reduce((a, b) => (countChains(b) > countChains(a) ? b : a), []);
  const position = positionOf(ranges, chain);
  const [half, setHalf] = useState<(number | undefined)[]>([]);
  const [from, to] = window ?? half;

  function zoom(from?: number, to?: number): void {
    const whole = to !== undefined && (from ?? 0) < to;
    setHalf(whole ? [] : [from, to]);
    adjust({ zoom: whole ? [from ?? 0, to] : null });
  }

  return (
    <div class="controls">
      <Choice
        label="Axis"
        value={axis}
        options={[
          ["step", "step"],
          ["time", "time"],
        ]}
        onValue={(x) => adjust({ x: x === "time" ? x : null, zoom: null })}
      />
      <span class="field">
        <NumberField
          label="Zoom from"
          text="Zoom"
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
        <button type="button" disabled={!window} onClick={() => zoom()}>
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
    </div>
  );
}
