// The JSON of monitor_server/dashboard/sampler. What cannot be estimated is null.

export const PAGE_ELEMENTS = 500;

export type Figure =
  | "mean"
  | "sd"
  | "q5"
  | "q50"
  | "q95"
  | "mcse"
  | "r_hat"
  | "ess_bulk"
  | "ess_tail"
  | "ess_per_second";

export interface Estimate extends Record<Figure, number | null> {
  name: string;
  leaf: number;
  element: number;
}

export interface Table {
  estimates: Estimate[];
  elements: number;
  chains: number;
  draws: number;
  thinned: boolean;
  left_out: number;
  marked: boolean;
  divergences: number | null;
}

export interface ChainPlots {
  chain: number;
  grid: number[];
  density: number[];
  ranks: number[];
  autocorrelation: number[];
}

export type Points = Record<"x" | "y" | "chain" | "step", number[]>;

export interface Plots {
  chains: ChainPlots[];
  draws: number;
  pair: Points;
  divergent: Points;
  divergences: number;
}
