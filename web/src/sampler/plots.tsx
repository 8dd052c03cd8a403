// The density, autocorrelation, rank and pair plots of an element's draws, and the energy plot.

import { useCallback, useMemo, useState } from "preact/hooks";
import type { ChainPlots, Energy, Plots, Points, Range } from "../api";
import { chainColour } from "../chains";
import * as format from "../format";
import { type Axis, extent, padded, scaleOf } from "../plot/axes";
import { type Draw, Plot, type Point } from "../plot/Plot";
import { dot, pen, stroke } from "../plot/strokes";
import { ink } from "../theme";

interface CurvesProps {
  /** A lane of a sweep has a name. */
  chains: (ChainPlots & { name?: string })[];
  busy: boolean;
}

type Curve = (chain: ChainPlots) => [number[], number[]];

interface ChartProps extends CurvesProps {
  label: string;
  x: Axis;
  y: Axis;
  draw: Draw;
  /** A chain's places along x, and its values there. */
  curve: Curve;
  /** A chain's value under the cursor. */
  read(chain: ChainPlots, x: number): number | undefined;
  note(x?: number): string;
}

function Chart({ chains, curve, read, note, ...plot }: ChartProps) {
  const [point, setPoint] = useState<Point>();
  const sheet = () => [
    ["chain", plot.x.title, plot.y.title ?? "draws"],
    ...chains.flatMap((chain) => {
      const [xs, ys] = curve(chain);
      return xs.map((x, i) => [chain.chain, x, ys[i]]);
    }),
  ];
  return (
    <>
      <Plot {...plot} sheet={sheet} cursor={point?.[0]} onPoint={setPoint} />
      <div class="legend">
        {chains.map((chain) => {
          const value = point && read(chain, point[0]);
          return (
            <span key={chain.chain}>
              <i style={{ background: `var(${chainColour(chain.chain)})` }} />
              <span class="quiet">{chain.name ?? chain.chain}</span>
              <span class="value">{value != null && format.number(value, 3)}</span>
            </span>
          );
        })}
      </div>
      <p class="note">{note(point?.[0])}</p>
    </>
  );
}

function useCurves(chains: ChainPlots[], curve: Curve): Draw {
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

export function Density({ chains, busy }: CurvesProps) {
  const curve: Curve = ({ grid, density }) => [grid, density];
  const draw = useCurves(chains, curve);
  const [, highest] = padded(extent([0, ...chains.flatMap((chain) => chain.density)]));
  const hint = chains.length > 1 ? "The chains' curves should agree." : "";
  return (
    <Chart
      {...{ chains, busy, draw, curve }}
      label="Density of each chain"
      x={{
        range: padded(extent(chains.flatMap((chain) => chain.grid)), false, 0.02),
        title: "value",
      }}
      y={{ range: [0, highest], title: "density" }}
      read={({ grid, density }, x) => {
        const [first = 0, second = 1] = grid;
        return density[Math.round((x - first) / (second - first))] ?? 0;
      }}
      note={(x) => (x === undefined ? hint : `at ${format.number(x)}`)}
    />
  );
}

const BARS_SHARE = 0.8;

/** Of a parameter that takes whole values: at each, a bar for each chain. */
export function Frequencies({ chains, busy }: CurvesProps) {
  const draw = useCallback<Draw>(
    (context, x, y) => {
      const width = (BARS_SHARE * (x(1) - x(0))) / chains.length;
      chains.forEach(({ chain, grid, density }, nth) => {
        pen(context, ink(chainColour(chain)));
        grid.forEach((at, i) => {
          const top = y(density[i] ?? 0);
          context.fillRect(x(at - BARS_SHARE / 2) + nth * width, top, width, y(0) - top);
        });
      });
    },
    [chains],
  );
  const [low, high] = extent(chains.flatMap((chain) => chain.grid)) ?? [0, 0];
  const [, highest] = padded(extent([0, ...chains.flatMap((chain) => chain.density)]));
  return (
    <Chart
      {...{ chains, busy, draw }}
      curve={({ grid, density }) => [grid, density]}
      label="Share of each value in each chain"
      x={{ range: [low - 0.5, high + 0.5], kind: "whole", title: "value" }}
      y={{ range: [0, highest], title: "share" }}
      read={({ density }, x) => density[Math.round(x) - low] ?? 0}
      note={(x) =>
        x === undefined ? "The share of the draws at each value." : `at ${Math.round(x)}`
      }
    />
  );
}

const rateOf = ({ grid, density }: ChainPlots) => density[grid.indexOf(1)] ?? 0;

/** Of a boolean: how often it is true in each chain. */
export function Rates({ chains, busy }: CurvesProps) {
  const draw = useCallback<Draw>(
    (context, x, y) => {
      chains.forEach((chain, row) => {
        pen(context, ink(chainColour(chain.chain)));
        const height = BARS_SHARE * (y(1) - y(0));
        context.fillRect(x(0), y(row + 0.5) - height / 2, x(rateOf(chain)) - x(0), height);
      });
    },
    [chains],
  );
  const names = chains.map(({ chain }) => String(chain));
  const rates = chains.map(rateOf);
  return (
    <Chart
      {...{ chains, busy, draw }}
      curve={(chain) => [[1], [rateOf(chain)]]}
      label="Rate in each chain"
      x={{ range: [0, Math.min(padded(extent([0, ...rates]))[1], 1)], title: "rate" }}
      y={{ range: [chains.length, 0], kind: "index", names }}
      read={rateOf}
      note={() =>
        `True in ${format.number((100 * rates.reduce((a, b) => a + b)) / rates.length, 3)}% of the draws.`
      }
    />
  );
}

const ENERGIES = [
  ["marginal", "energy", "--text"],
  ["transition", "its change in a transition", "--accent"],
] as const;

export function EnergyPlot({ energy, busy }: { energy: Energy; busy: boolean }) {
  const { grid, marginal, transition, bfmi } = energy;
  const draw = useCallback<Draw>(
    (context, x, y) => {
      for (const [key, , colour] of ENERGIES) {
        pen(context, ink(colour), 1.6);
        stroke(context, x, y, { xs: grid, ys: energy[key] });
      }
    },
    [energy],
  );
  return (
    <>
      <Plot
        label="Densities of the energy and of its change"
        x={{ range: padded(extent(grid), false, 0.02), title: "energy" }}
        y={{ range: [0, padded(extent([0, ...marginal, ...transition]))[1]], title: "density" }}
        {...{ draw, busy }}
        sheet={() => [
          ["energy", "marginal", "transition"],
          ...grid.map((at, i) => [at, marginal[i], transition[i]]),
        ]}
      />
      <div class="legend">
        {ENERGIES.map(([key, name, colour]) => (
          <span key={key}>
            <i style={{ background: `var(${colour})` }} />
            <span class="quiet">{name}</span>
          </span>
        ))}
      </div>
      <p class="note">
        The two should be about as wide.
        {bfmi !== null && ` The lowest E-BFMI is ${bfmi.toFixed(2)}.`}
      </p>
    </>
  );
}

export function Autocorrelation({ chains, busy }: CurvesProps) {
  const curve: Curve = ({ autocorrelation }) => [[...autocorrelation.keys()], autocorrelation];
  const draw = useCurves(chains, curve);
  const values = chains.flatMap((chain) => chain.autocorrelation);
  const lags = Math.max(...chains.map((chain) => chain.autocorrelation.length), 2);
  return (
    <Chart
      {...{ chains, busy, draw, curve }}
      label="Autocorrelation of each chain"
      x={{ range: [0, lags - 1], kind: "whole", title: "lag" }}
      y={{ range: padded(extent([0, 1, ...values])), title: "autocorrelation" }}
      read={({ autocorrelation }, x) => autocorrelation[Math.round(x)]}
      note={(x) => (x === undefined ? "By lag. It should fall to 0 soon." : `lag ${Math.round(x)}`)}
    />
  );
}

export function Ranks({ chains, busy }: CurvesProps) {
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
      curve={({ ranks }) => [ranks.map((_, bin) => (100 * bin) / bins), ranks]}
      x={{ range: [0, 100], title: "percentile" }}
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

interface PairsProps {
  plots: Plots;
  names: [x: string, y: string];
  logs: [x: boolean, y: boolean];
  busy: boolean;
}

const NEAR = 0.03;

/** How many draws diverged and, if fewer are ringed, why. */
function ringedOf(plots: Plots, [logX, logY]: PairsProps["logs"]): string {
  const { divergent, divergences_left_out: leftOut } = plots;
  const all = plots.divergences ?? 0;
  const { x, y } = divergent;
  const ringed = x.filter((at, i) => !(logX && at <= 0) && !(logY && (y[i] ?? 0) <= 0)).length;
  if (ringed === all) return `${format.count(all)} divergent, ringed`;
  const reasons: [number, string][] = [
    [leftOut, "at steps whose draws were not recorded"],
    [all - leftOut - x.length, "not finite, or too many to draw"],
    [x.length - ringed, "at or below 0"],
  ];
  const why = reasons.flatMap(([n, reason]) => (n > 0 ? `${format.count(n)} ${reason}` : []));
  return `${format.count(all)} divergent: ${format.count(ringed)} ringed, ${why.join(", ")}`;
}

export function Pairs({ plots, names, logs, busy }: PairsProps) {
  const { pair, divergent, divergences, draws } = plots;
  const [point, setPoint] = useState<Point>();
  const [x, y] = useMemo(() => {
    const axis = (name: "x" | "y", log: boolean): Axis => ({
      range: padded(extent([...pair[name], ...divergent[name]], log), log),
      kind: log ? "log" : "value",
      title: names[name === "x" ? 0 : 1],
    });
    return [axis("x", logs[0]), axis("y", logs[1])];
  }, [plots, logs.join(), names.join()]);

  const draw = useCallback<Draw>(
    (context, x, y) => {
      const colours = new Map(
        [...new Set(pair.chain)].map((chain) => [chain, ink(chainColour(chain))]),
      );
      pair.chain.forEach((chain, i) => {
        pen(context, colours.get(chain) ?? "", 1, 0.4);
        dot(context, x(pair.x[i] ?? 0), y(pair.y[i] ?? 0), 1.7);
      });
      // Larger and ringed, so that they stand out by more than their colour.
      const [ring, core] = [ink("--text"), ink("--divergent")];
      divergent.x.forEach((at, i) => {
        for (const [colour, radius] of [[ring, 3.6] as const, [core, 2.8] as const]) {
          pen(context, colour);
          dot(context, x(at), y(divergent.y[i] ?? 0), radius);
        }
      });
    },
    [plots],
  );

  function reading([right, up]: Point): string | undefined {
    const [across, down] = [scaleOf(x, [0, 1]), scaleOf(y, [0, 1])];
    const nearest = (points: Points) => {
      const gaps = points.x.map(
        (at, i) => Math.hypot(across(at) - across(right), down(points.y[i] ?? 0) - down(up)) || 0,
      );
      const i = gaps.indexOf(Math.min(...gaps));
      if (!((gaps[i] ?? 1) < NEAR)) return undefined;
      const values = [points.x[i], points.y[i]].map((value) => format.number(value ?? 0));
      return `chain ${points.chain[i]}, step ${format.count(points.step[i] ?? 0)}: ${values.join(", ")}`;
    };
    const diverged = nearest(divergent);
    return diverged ? `${diverged}, divergent` : nearest(pair);
  }

  const shown = pair.x.length + divergent.x.length;
  return (
    <>
      <Plot
        label={`${names[1]} against ${names[0]}`}
        {...{ x, y, draw, busy }}
        sheet={() => [
          ["chain", "step", ...names, "divergent"],
          ...[pair, divergent].flatMap(({ chain, step, x, y }, diverged) =>
            x.map((at, i) => [chain[i], step[i], at, y[i], diverged]),
          ),
        ]}
        onPoint={setPoint}
      />
      <p class="note">
        <span class="value">
          {(point && reading(point)) ??
            `${names[0]} across, ${names[1]} up · ${shown < draws ? `${format.count(shown)} of ` : ""}${format.plural(draws, "draw")}`}
        </span>
        {!!divergences && <span class="bad"> · {ringedOf(plots, logs)}</span>}
      </p>
    </>
  );
}
