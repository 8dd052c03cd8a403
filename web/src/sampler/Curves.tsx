// The density, autocorrelation and rank plots: one shape for each chain.

import { useCallback, useState } from "preact/hooks";
import type { ChainPlots, Range } from "../api";
import { chainColour } from "../chains";
import * as format from "../format";
import { type Axis, extent, padded } from "../plot/axes";
import { type Draw, Plot, type Point } from "../plot/Plot";
import { pen, stroke } from "../plot/strokes";
import { ink } from "../theme";

interface Props {
  chains: ChainPlots[];
  busy: boolean;
}

interface ChartProps extends Props {
  label: string;
  x: Axis;
  y: Axis;
  draw: Draw;
  /** A chain's value under the cursor. */
  read(chain: ChainPlots, x: number): number | undefined;
  note(x?: number): string;
}

function Chart({ chains, read, note, ...plot }: ChartProps) {
  const [point, setPoint] = useState<Point>();
  return (
    <>
      <Plot {...plot} cursor={point?.[0]} onPoint={setPoint} />
      <div class="legend">
        {chains.map((chain) => {
          const value = point && read(chain, point[0]);
          return (
            <span key={chain.chain}>
              <i style={{ background: `var(${chainColour(chain.chain)})` }} />
              <span class="quiet">{chain.chain}</span>
              <span class="value">{value != null && format.number(value, 3)}</span>
            </span>
          );
        })}
      </div>
      <p class="note">{note(point?.[0])}</p>
    </>
  );
}

function useCurves(chains: ChainPlots[], curve: (chain: ChainPlots) => [number[], number[]]): Draw {
  return useCallback<Draw>(
    (context, x, y) => {
      for (const chain of chains) {
        const [xs, ys] = curve(chain);
        pen(context, ink(chainColour(chain.chain)), 1.4);
        stroke(context, x, y, { xs, ys });
      }
    },
    [chains],
  );
}

export function Density({ chains, busy }: Props) {
  const draw = useCurves(chains, ({ grid, density }) => [grid, density]);
  const [, highest] = padded(extent([0, ...chains.flatMap((chain) => chain.density)]));
  const hint = chains.length > 1 ? "The chains' curves should agree." : "";
  return (
    <Chart
      {...{ chains, busy, draw }}
      label="Density of each chain"
      x={{ range: padded(extent(chains.flatMap((chain) => chain.grid)), false, 0.02) }}
      y={{ range: [0, highest] }}
      read={({ grid, density }, x) => {
        const [first = 0, second = 1] = grid;
        return density[Math.round((x - first) / (second - first))] ?? 0;
      }}
      note={(x) => (x === undefined ? hint : `at ${format.number(x)}`)}
    />
  );
}

export function Autocorrelation({ chains, busy }: Props) {
  const draw = useCurves(chains, ({ autocorrelation }) => [
    [...autocorrelation.keys()],
    autocorrelation,
  ]);
  const values = chains.flatMap((chain) => chain.autocorrelation);
  const lags = Math.max(...chains.map((chain) => chain.autocorrelation.length), 2);
  return (
    <Chart
      {...{ chains, busy, draw }}
      label="Autocorrelation of each chain"
      x={{ range: [0, lags - 1], kind: "whole" }}
      y={{ range: padded(extent([0, 1, ...values])) }}
      read={({ autocorrelation }, x) => autocorrelation[Math.round(x)]}
      note={(x) => (x === undefined ? "By lag. It should fall to 0 soon." : `lag ${Math.round(x)}`)}
    />
  );
}

export function Ranks({ chains, busy }: Props) {
  const bins = chains[0]?.ranks.length ?? 1;
  const draw = useCallback<Draw>(
    (context, x, y) => {
      const counts = chains.flatMap((chain) => chain.ranks);
      const scale = (0.9 * (y(1) - y(0))) / Math.max(...counts);
      const even = counts.reduce((a, b) => a + b) / counts.length;
      const [left, right] = x.range() as Range;
      const bar = (right - left) / bins;
      chains.forEach(({ chain, ranks }, row) => {
        pen(context, ink(chainColour(chain)));
        ranks.forEach((count, i) => {
          context.fillRect(left + i * bar + 0.5, y(row + 1), bar - 1, -count * scale);
        });
        pen(context, ink("--text"), 1, 0.6);
        context.fillRect(left, Math.round(y(row + 1) - even * scale), right - left, 1);
      });
    },
    [chains],
  );
  const binAt = (x: number) => Math.floor((x * bins) / 100);
  return (
    <Chart
      {...{ chains, busy, draw }}
      label="Histogram of each chain's ranks"
      x={{ range: [0, 100] }}
      y={{
        range: [chains.length, 0],
        kind: "index",
        names: chains.map(({ chain }) => String(chain)),
      }}
      read={({ ranks }, x) => ranks[binAt(x)]}
      note={(x) =>
        x === undefined
          ? "By percentile among all draws. Each chain should be flat."
          : `draws ranked from ${(100 * binAt(x)) / bins}% to ${(100 * (binAt(x) + 1)) / bins}%`
      }
    />
  );
}
