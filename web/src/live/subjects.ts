// What a panel can ask for, as monitor_server/dashboard/views/subjects.py defines it.

export type Range = [low: number, high: number];
export type Part = "modulus" | "phase";
export type Pooling = "extreme" | "mean";

interface OfLeaf {
  folder: string;
  leaf: number;
  part?: Part;
}

export interface Trace extends OfLeaf {
  kind: "lines";
  chains: number[];
  measure?: "element" | "norm" | "min" | "max" | "non_finite";
  element?: number;
  axis?: "step" | "time";
  window?: Range;
  bins?: number;
}

export interface Sweep extends OfLeaf {
  kind: "sweep";
  chain: number;
  window?: Range;
  elements?: Range;
  pooling?: Pooling;
}

export interface Histogram extends OfLeaf {
  kind: "histogram";
  chain: number;
  window?: Range;
  bounds?: Range;
}

export interface Axes {
  down?: number;
  across: number;
  channel?: number;
}

export interface Plane extends OfLeaf, Axes {
  kind: "plane";
  chain: number;
  step?: number;
  versus?: number;
  index?: number[];
  box?: number[];
  pooling?: Pooling;
  cells?: number;
}

export type Subject = Trace | Sweep | Histogram | Plane;
