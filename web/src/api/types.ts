// Generated from the server's models. Do not edit; run `.venv/bin/python -m web.generate_types`.

export type JsonValue = unknown;
/**
 * @minItems 3
 * @maxItems 3
 */
export type Outcome = [
  string,
  {
    [k: string]: number;
  },
  {
    [k: string]: number;
  },
];

export interface Absence {
  kind: "missing" | "deleted" | "damaged";
  problem: string;
}
/**
 * One element's mean over all chains, with the least and the greatest of them.
 */
export interface Band {
  folder: string;
  leaf: number;
  part?: "real" | "imaginary" | "modulus" | "phase";
  window?: [number, number] | null;
  element?: number;
  axis?: "step" | "time";
  bins?: number;
  smoothing?: number;
  kind: "band";
}
export interface BandHead {
  panel: number;
  reset: boolean;
  /**
   * The values in a cell.
   */
  stride: number;
  /**
   * How many of the series' rows the view has seen.
   */
  rows: number;
  /**
   * Whether more history follows.
   */
  loading: boolean;
  /**
   * In a tensor's picture, the most that a step has.
   */
  repeats: number;
  kind: "band";
  /**
   * Whether it is of evenly spaced steps only.
   */
  thinned: boolean;
}
export interface BarDetail {
  name: string;
  chain_count: number;
  /**
   * The first 64.
   */
  chains: ChainBar[];
  in_turn: TurnsBar | null;
}
export interface ChainBar {
  done: number;
  total: number | null;
  rate: number | null;
  chain: number;
}
/**
 * The sum of chains that run in turn, with those that have not begun.
 */
export interface TurnsBar {
  done: number;
  total: number | null;
  rate: number | null;
  turns: number;
}
/**
 * A deleted run that can still be restored.
 */
export interface BinnedRun {
  id: string;
  name: string;
  started: number;
  rows: number;
  status: ("running" | "finished" | "failed" | "stopped" | "lost") | null;
  tags: string[];
  /**
   * The first few, cut short.
   */
  settings: {
    [k: string]: string;
  };
  /**
   * What it aimed at, and its value.
   */
  result: [string, string] | null;
  /**
   * Seconds since 1970, by the server's clock.
   */
  deleted: number;
  /**
   * From then on, it may be deleted for good.
   */
  expires: number;
}
export interface Cell {
  /**
   * A result has all its digits.
   */
  text: string;
  /**
   * If text is only a part of it.
   */
  whole: string | null;
}
export interface ChainPlots {
  chain: number;
  grid: number[];
  /**
   * For whole numbers, the share of each.
   */
  density: number[];
  /**
   * Counts in equal bins of the rank among all chains.
   */
  ranks: number[];
  /**
   * From lag 0.
   */
  autocorrelation: number[];
}
/**
 * Of the chain's draws or, until it has some, of its warm-up. What is not recorded is null.
 */
export interface ChainRow {
  chain: number;
  name: string;
  warming_up: boolean;
  iterations: number;
  /**
   * The latest.
   */
  step_size: number | null;
  /**
   * For each iteration.
   */
  gradients: number | null;
  /**
   * For each iteration.
   */
  seconds: number | null;
  divergences: number | null;
}
export interface ChainTable {
  series: string;
  /**
   * Of the first few chains.
   */
  rows: ChainRow[];
  chains: number;
  /**
   * After the warm-up, by chain, if any.
   */
  divergences: {
    [k: string]: number;
  } | null;
  /**
   * Of all chains after the warm-up, if all are known and of one fit.
   */
  gradients: number | null;
}
/**
 * The state of the git repository that a program ran from.
 */
export interface Checkout {
  commit: string;
  /**
   * Whether tracked files had changed. Null if git took too long.
   */
  dirty: boolean | null;
}
export interface Contrast {
  /**
   * Without grouping, each run is one.
   */
  groups: RunGroup[];
  /**
   * Their keys, in the order asked.
   */
  ranking: string[];
  columns: ListColumn[];
  /**
   * The keys of such settings.
   */
  differing: string[];
  /**
   * The key and the text of each setting that all share.
   */
  same: [string, string][];
  /**
   * Names.
   */
  results: string[];
  /**
   * Ids that no run has.
   */
  missing: string[];
  /**
   * Of all the runs.
   */
  rows: number;
  /**
   * Whether any run has lanes, or is one.
   */
  sweeps: boolean;
  problem: string | null;
}
export interface RunGroup {
  /**
   * It stays the same while runs come and go.
   */
  key: string;
  /**
   * What tells it from the others.
   */
  label: string;
  /**
   * Of its runs. A lane's is id/chain.
   */
  ids: string[];
  /**
   * Those of them that the search found.
   */
  found: string[];
  /**
   * Its runs' different names; at most three.
   */
  names: string[];
  statuses: {
    [k: string]: number;
  };
  /**
   * Of what it is grouped by.
   */
  cells: {
    [k: string]: Cell;
  };
  spreads: {
    [k: string]: ResultSpread;
  };
}
/**
 * Of one result over a group's runs. Each number is text, with all its digits.
 */
export interface ResultSpread {
  mean: string;
  low: string;
  /**
   * Like low, it passes over NaN.
   */
  high: string;
  /**
   * The runs in which it is NaN.
   */
  undefined: number;
  /**
   * The runs that have this result.
   */
  count: number;
}
export interface ListColumn {
  key: string;
  title: string;
  kind: "setting" | "result";
  /**
   * Whether its greatest values come first.
   */
  falls: boolean;
}
/**
 * What is null or left out is no longer said of the series. Its labels stay.
 */
export interface Describing {
  /**
   * Its name.
   */
  series: string;
  draws?: boolean | null;
  warmup?: number | null;
}
/**
 * What ``describe`` or an integration has set for a series' name. None means not set.
 */
export interface Description {
  dims: {
    [k: string]: (string | null)[];
  } | null;
  coords: {
    [k: string]: (string | number | boolean)[];
  } | null;
  draws: boolean | null;
  warmup: number | null;
  goal: ("min" | "max") | null;
  ignore: string[] | null;
  layers: Layer[] | null;
  implied: Model | null;
  chains: {
    [k: string]: (string | number | boolean)[];
  } | null;
}
/**
 * What ``probe`` knows of one position along the dimension ``layer``.
 */
export interface Layer {
  name: string;
  kind: "dense" | "convolution" | "embedding" | "attention";
  shape: number[];
  dtype: string;
  file: string | null;
  line: number | null;
  trained: boolean;
  activation: boolean;
  last: boolean;
  examples: number;
  depth: number;
}
/**
 * What an integration knows of a fit's model, beyond its labels.
 */
export interface Model {
  dims: {
    [k: string]: (string | null)[];
  } | null;
  coords: {
    [k: string]: (string | number | boolean)[];
  } | null;
  derived: string[] | null;
  parents: {
    [k: string]: string[];
  } | null;
  iterations: number | null;
  variational: boolean | null;
}
/**
 * The worst figures of a series of draws. Each is null if no element has one.
 */
export interface Diagnostics {
  series: string;
  chains: number;
  /**
   * In each chain.
   */
  draws: number;
  r_hat: Worst | null;
  ess_bulk: Worst | null;
  ess_tail: Worst | null;
}
export interface Worst {
  name: string;
  value: number;
}
/**
 * The densities of the energy about its chain's mean, and of its change in one transition.
 */
export interface Energy {
  grid: number[];
  marginal: number[];
  transition: number[];
  /**
   * Of the chain that has the lowest.
   */
  bfmi: number | null;
}
/**
 * Of one element. What cannot be estimated is null.
 */
export interface Estimate {
  name: string;
  leaf: number;
  /**
   * Its index in the flattened leaf.
   */
  element: number;
  mean: number | null;
  sd: number | null;
  q5: number | null;
  q50: number | null;
  q95: number | null;
  /**
   * Of the mean.
   */
  mcse: number | null;
  r_hat: number | null;
  ess_bulk: number | null;
  ess_tail: number | null;
  /**
   * Of the bulk.
   */
  ess_per_second: number | null;
  ess_per_gradient: number | null;
}
export interface Evidence {
  folder: string;
  leaf: number | null;
  element: number | null;
  chain: number | null;
  step: number | null;
  /**
   * The last step, if it is a stretch.
   */
  until: number | null;
}
export interface Failure {
  panel: number;
  problem: string;
}
/**
 * The server's text message. It leaves out the parts that have not changed.
 */
export interface FeedMessage {
  /**
   * Of new series.
   */
  layouts: SeriesLayout[];
  state: RunState | null;
  info: RunInfo | null;
  roles: Roles | null;
  failure: Failure | null;
  absence: Absence | null;
}
export interface SeriesLayout {
  folder: string;
  name: string;
  leaves: StoredLeaf[];
  /**
   * If its paths are shown otherwise.
   */
  titles: string[] | null;
}
export interface StoredLeaf {
  path: string;
  dtype:
    | (
        | "bool"
        | "int8"
        | "int16"
        | "int32"
        | "int64"
        | "uint8"
        | "uint16"
        | "uint32"
        | "uint64"
        | "float16"
        | "float32"
        | "float64"
        | "complex64"
        | "complex128"
      )
    | "string";
  shape: number[];
  original: string | null;
  kind: ("text" | "table" | "image" | "video") | null;
  channel_axis: (-1 | -3) | null;
  fps: number | null;
}
/**
 * The part of a run that changes with its rows.
 */
export interface RunState {
  id: string;
  name: string;
  status: "running" | "finished" | "failed" | "stopped" | "lost";
  /**
   * Seconds since 1970, by the client's clock.
   */
  started: number;
  updated: number;
  rows: number;
  /**
   * Rows for which the client had no room.
   */
  dropped: number;
  progress: {
    [k: string]: Progress;
  };
  /**
   * Why the run cannot be read or written.
   */
  trouble: string | null;
  /**
   * Whether files are lost; trouble says which.
   */
  damaged: boolean;
  tags: string[];
  /**
   * Whether it listens for a request to stop.
   */
  stoppable: boolean;
  /**
   * Whether it was asked to, and still runs.
   */
  stopping: boolean;
  /**
   * Empty unless the run is multi-host.
   */
  processes: ProcessState[];
  bars: BarDetail[];
  series: SeriesState[];
  /**
   * Step time, memory and compilations, as names and text.
   */
  system: [string, string][];
}
/**
 * A bar's chain that is furthest behind, or the sum of chains that run in turn.
 */
export interface Progress {
  done: number;
  total: number | null;
}
export interface ProcessState {
  index: number;
  host: string;
  rows: number;
  connected: boolean;
  /**
   * Seconds behind the most advanced process.
   */
  lag: number;
}
export interface SeriesState {
  folder: string;
  rows: number;
  /**
   * Ranges [first, last].
   */
  chains: [number, number][];
}
export interface RunInfo {
  config: JsonValue;
  /**
   * The config as dotted names and text, with every digit.
   */
  settings: [string, string][];
  note: string;
  git: Checkout | null;
  error: string | null;
  /**
   * What in stop_on ended it.
   */
  stop_reason: string | null;
  command: string[];
  versions: {
    [k: string]: string;
  };
  devices: string[];
  host: string;
  attempts: number;
  /**
   * By series.
   */
  described: {
    [k: string]: Description;
  };
  muted_findings: Scope[];
}
/**
 * What a finding is about. It stays the same while the finding's figures change.
 */
export interface Scope {
  kind: string;
  series: string | null;
  leaf: string | null;
}
export interface Roles {
  /**
   * Those whose role has been worked out so far.
   */
  series: SeriesRole[];
  /**
   * The folder that the Sampler tab opens with.
   */
  draws: string | null;
  /**
   * Whether it is one.
   */
  sampler: "surely" | "perhaps" | "no";
  /**
   * The folders of the Layers tab.
   */
  models: string[];
  lanes: LaneNames | null;
  /**
   * The scalar that leads the page.
   */
  aim: string | null;
}
export interface SeriesRole {
  folder: string;
  role: ("draws" | "statistics" | "warmup" | "warmup_statistics") | null;
  /**
   * Whether a later fit has taken its place.
   */
  superseded: boolean;
  /**
   * Whether a later attempt replaced some rows.
   */
  is_cut: boolean;
  /**
   * Whether its warm-up is a series too.
   */
  warmup_apart: boolean;
  /**
   * With current rows, as [first, last].
   */
  chains: [number, number][];
  labels: SeriesLabels | null;
  /**
   * Whether its chains are the run's lanes.
   */
  lanes: boolean;
  /**
   * Whether the Layers tab shows it.
   */
  in_layers: boolean;
}
/**
 * Those that fit the leaves of a series, as text.
 */
export interface SeriesLabels {
  /**
   * By the leaf's place in the series.
   */
  dims: {
    [k: string]: (string | null)[];
  };
  coords: {
    [k: string]: string[];
  };
  /**
   * Changes whenever they do.
   */
  digest: string;
}
export interface LaneNames {
  /**
   * By chain.
   */
  names: string[];
  /**
   * By chain, the first lane of its group.
   */
  group: number[];
  /**
   * By the first lane of each.
   */
  groups: {
    [k: string]: string;
  };
}
export interface Finding {
  /**
   * The check that made it, such as non_finite or r_hat.
   */
  kind: string;
  /**
   * A warning alone fails no run.
   */
  severity: "problem" | "warning";
  title: string;
  text: string;
  advice: string;
  /**
   * The name of the series that it is about.
   */
  series: string | null;
  /**
   * The path of the leaf that shows it best.
   */
  leaf: string | null;
  /**
   * Whether it is about that leaf alone.
   */
  of_leaf: boolean;
  evidence: Evidence | null;
  /**
   * The element to plot it against.
   */
  partner: Evidence | null;
  /**
   * Other leaves that show it.
   */
  links: Link[];
  /**
   * All that show it, if known.
   */
  chains: number[];
  /**
   * What it has led to.
   */
  consequences: Finding[];
  /**
   * With line, the code that caused it.
   */
  file: string | null;
  line: number | null;
  /**
   * The view in which the evidence is best seen.
   */
  shown_in: "leaf" | "logarithmic_leaf" | "sampler" | "layers" | "charts_by_time";
  scope: Scope;
}
export interface Link {
  title: string;
  evidence: Evidence;
}
export interface Fit {
  id: string;
  label: string;
  /**
   * Of its draws.
   */
  folder: string;
  rows: number;
  /**
   * In a sweep, the first lane of its group.
   */
  lane: number | null;
  /**
   * Of its run.
   */
  groups_left_out: number;
}
export interface FoundRun {
  id: string;
  name: string;
  status: "running" | "finished" | "failed" | "stopped" | "lost";
  /**
   * Seconds since 1970, by the client's clock.
   */
  started: number;
  updated: number;
  rows: number;
  /**
   * Rows for which the client had no room.
   */
  dropped: number;
  progress: {
    [k: string]: Progress;
  };
  /**
   * Why the run cannot be read or written.
   */
  trouble: string | null;
  /**
   * Whether files are lost; trouble says which.
   */
  damaged: boolean;
  tags: string[];
  /**
   * Its beginning.
   */
  note: string;
  /**
   * Its id or, for a lane, id/chain.
   */
  key: string;
  /**
   * If it is one lane of a sweep.
   */
  chain: number | null;
  /**
   * How many the sweep has.
   */
  lanes: number | null;
  /**
   * Of a whole sweep, that of its best group.
   */
  lane_name: string | null;
  cells: {
    [k: string]: Cell;
  };
}
export interface GroupCurves {
  /**
   * Of each group's band, by key.
   */
  cells: {
    [k: string]: (number | null)[][];
  };
  /**
   * Of its runs' last values, if they are known.
   */
  last: {
    [k: string]: ResultSpread;
  };
  /**
   * The runs that do not have this result.
   */
  lacking: number;
  unreadable: number;
  /**
   * Whether some run is drawn from evenly spaced steps only.
   */
  thinned: boolean;
}
/**
 * How the leaf's values are spread, against its step.
 */
export interface Histogram {
  folder: string;
  leaf: number;
  part?: "real" | "imaginary" | "modulus" | "phase";
  chain: number;
  repeat?: number | null;
  window?: [number, number] | null;
  kind: "histogram";
  bounds?: [number, number] | null;
}
export interface HistogramHead {
  panel: number;
  reset: boolean;
  /**
   * The values in a cell.
   */
  stride: number;
  /**
   * How many of the series' rows the view has seen.
   */
  rows: number;
  /**
   * Whether more history follows.
   */
  loading: boolean;
  /**
   * In a tensor's picture, the most that a step has.
   */
  repeats: number;
  kind: "histogram";
  /**
   * Of a bin, in steps.
   */
  width: number;
  /**
   * Whether some bin has more rows than the one shown.
   */
  skips: boolean;
}
export interface LayerRow {
  name: string;
  /**
   * A summary does not tell it.
   */
  shape: number[] | null;
  size: number | null;
  kind: string | null;
  file: string | null;
  line: number | null;
  trained: boolean;
  /**
   * With element, where its own chart is.
   */
  leaf: number;
  element: number | null;
}
export interface LayerStatistic {
  name: string;
  /**
   * In a probe's series.
   */
  leaf: number | null;
  steps: number[];
  /**
   * By step, and then by layer.
   */
  values: (number | null)[][];
}
export interface Layers {
  order: "data flow" | "names";
  rows: LayerRow[];
  statistics: LayerStatistic[];
  /**
   * Whether they are of evenly spaced steps only.
   */
  thinned: boolean;
}
export interface LinesHead {
  panel: number;
  reset: boolean;
  /**
   * The values in a cell.
   */
  stride: number;
  /**
   * How many of the series' rows the view has seen.
   */
  rows: number;
  /**
   * Whether more history follows.
   */
  loading: boolean;
  /**
   * In a tensor's picture, the most that a step has.
   */
  repeats: number;
  kind: "lines";
  /**
   * Of a bin, in steps or seconds.
   */
  width: number;
}
export interface Listing {
  runs: FoundRun[];
  groups: RunGroup[];
  group_count: number;
  /**
   * The runs in all groups, found or not.
   */
  members: number;
  columns: ListColumn[];
  /**
   * The keys of such settings.
   */
  differing: string[];
  /**
   * Keys, if choices were asked.
   */
  settings: string[];
  /**
   * Names, likewise.
   */
  results: string[];
  /**
   * Results that health gives.
   */
  figures: string[];
  everyone: MatchingRun[] | null;
  matches: number;
  total: number;
  /**
   * Whether any run has lanes.
   */
  sweeps: boolean;
  /**
   * The runs whose results are still being worked out.
   */
  unknown: number;
  /**
   * What is wrong with the query.
   */
  problem: string | null;
  /**
   * Its terms that no run meets.
   */
  unmet: string[];
  health: {
    [k: string]: Report;
  };
}
export interface MatchingRun {
  key: string;
  id: string;
  name: string;
  status: string;
  tags: string[];
}
export interface Report {
  /**
   * The gravest first.
   */
  findings: Finding[];
  /**
   * False until the examination has ended; ask again.
   */
  complete: boolean;
  /**
   * What was judged, as phrases for a list.
   */
  judged: string[];
  /**
   * What was found to be well, as sentences.
   */
  well: string[];
  /**
   * Why the run cannot be called well, as sentences.
   */
  unjudged: string[];
  outlooks: Outlook[];
  diagnostics: Diagnostics[];
  chain_tables: ChainTable[];
  /**
   * Limits of what was judged.
   */
  notes: string[];
  /**
   * Left out of the findings.
   */
  muted: Scope[];
  verdict: "ok" | "problems" | "warnings" | "not_judged";
}
/**
 * How far a running sampler is from the thresholds.
 */
export interface Outlook {
  series: string;
  /**
   * Null if that cannot be said yet.
   */
  on_course: boolean | null;
  text: string;
}
export interface Media {
  kind: "text" | "table" | "image" | "video";
  step: number;
  first: number;
  previous: number;
  next: number;
  last: number;
  /**
   * How many rows this step has.
   */
  repeats: number;
  /**
   * Or a table's JSON, or a picture's URL.
   */
  text: string | null;
  pixels: Pixels | null;
}
/**
 * An array as frames of RGBA bytes, with the pictures of a batch in a grid.
 */
export interface Pixels {
  /**
   * Compressed with zlib, in base64.
   */
  data: string;
  frames: number;
  height: number;
  width: number;
  fps: number | null;
  /**
   * Of the array.
   */
  shape: number[];
  /**
   * How many of the batch are in the grid.
   */
  shown: number;
  batch: number;
  /**
   * One pixel in so many is shown, down and across.
   */
  stride: number;
  /**
   * The values of black and white, unless those are the usual ones.
   */
  stretch: [number, number] | null;
  non_finite: boolean;
}
/**
 * A finding's scope.
 */
export interface Muting {
  kind: string;
  series?: string | null;
  leaf?: string | null;
  muted?: boolean;
}
export interface PageOfRuns {
  /**
   * Newest first.
   */
  runs: RunItem[];
  total: number;
  /**
   * The offset of the next page, if there is one.
   */
  next: number | null;
}
export interface RunItem {
  id: string;
  name: string;
  status: "running" | "finished" | "failed" | "stopped" | "lost";
  /**
   * Seconds since 1970, by the client's clock.
   */
  started: number;
  updated: number;
  rows: number;
  /**
   * Rows for which the client had no room.
   */
  dropped: number;
  progress: {
    [k: string]: Progress;
  };
  /**
   * Why the run cannot be read or written.
   */
  trouble: string | null;
  /**
   * Whether files are lost; trouble says which.
   */
  damaged: boolean;
  tags: string[];
  config: JsonValue;
  note: string;
  git: Checkout | null;
  /**
   * For each scalar. Null while they are being worked out.
   */
  results: {
    [k: string]: ResultFigures;
  } | null;
  /**
   * The goals of its scalars, and under * its lanes' settings.
   */
  described: {
    [k: string]: Description;
  };
}
/**
 * Of several chains, each is the mean of theirs. min and max pass over NaN.
 */
export interface ResultFigures {
  last: number | ("NaN" | "Infinity" | "-Infinity");
  min: number | ("NaN" | "Infinity" | "-Infinity");
  max: number | ("NaN" | "Infinity" | "-Infinity");
}
export interface PanelRequest {
  id: number;
  subject: Trace | Band | Sweep | Histogram | Plane;
}
/**
 * One number for each row, as lines.
 */
export interface Trace {
  folder: string;
  leaf: number;
  part?: "real" | "imaginary" | "modulus" | "phase";
  window?: [number, number] | null;
  element?: number;
  axis?: "step" | "time";
  bins?: number;
  smoothing?: number;
  kind: "lines";
  chains: number[];
  measure?: "element" | "norm" | "min" | "max" | "non_finite";
}
/**
 * The flattened leaf against its step.
 */
export interface Sweep {
  folder: string;
  leaf: number;
  part?: "real" | "imaginary" | "modulus" | "phase";
  chain: number;
  repeat?: number | null;
  window?: [number, number] | null;
  kind: "sweep";
  elements?: [number, number] | null;
  pooling?: "extreme" | "mean";
}
/**
 * Up to three axes of one row, or of the difference between two.
 */
export interface Plane {
  folder: string;
  leaf: number;
  part?: "real" | "imaginary" | "modulus" | "phase";
  chain: number;
  repeat?: number | null;
  kind: "plane";
  step?: number | null;
  versus?: number | null;
  down?: number | null;
  across: number;
  channel?: number | null;
  batch?: number | null;
  index?: number[];
  box?: [number, number, number, number] | null;
  pooling?: "extreme" | "mean";
  cells?: number;
}
export interface PlaneHead {
  panel: number;
  reset: boolean;
  /**
   * The values in a cell.
   */
  stride: number;
  /**
   * How many of the series' rows the view has seen.
   */
  rows: number;
  /**
   * Whether more history follows.
   */
  loading: boolean;
  /**
   * In a tensor's picture, the most that a step has.
   */
  repeats: number;
  kind: "plane";
  /**
   * Top, bottom, left and right.
   *
   * @minItems 4
   * @maxItems 4
   */
  box: [number, number, number, number];
  /**
   * The elements in a value, down and across.
   *
   * @minItems 2
   * @maxItems 2
   */
  group: [number, number];
  /**
   * Height, width and channels.
   *
   * @minItems 3
   * @maxItems 3
   */
  shape: [number, number, number];
  /**
   * Whether each value is followed by its place in its group.
   */
  placed: boolean;
  /**
   * How many of a batch follow one another.
   */
  planes: number;
  step: number;
  versus: number | null;
  /**
   * The steps on each side.
   *
   * @minItems 2
   * @maxItems 2
   */
  around_versus: [number, number];
  first: number;
  previous: number;
  next: number;
  last: number;
}
export interface Plots {
  /**
   * Up to 8.
   */
  chains: ChainPlots[];
  /**
   * Whether the densities are shares of whole numbers.
   */
  discrete: boolean;
  /**
   * In all chains.
   */
  draws: number;
  pair: Points;
  divergent: Points;
  /**
   * In every chain in full, as health counts them.
   */
  divergences: number | null;
  /**
   * Those whose draws were not recorded.
   */
  divergences_left_out: number;
}
export interface Points {
  x: number[];
  y: number[];
  chain: number[];
  step: number[];
}
/**
 * The two ways to make the chains equal, where some are far shorter than others.
 */
export interface Ragged {
  longest: Selection;
  all: Selection;
}
/**
 * Some chains, cut to the same length.
 */
export interface Selection {
  /**
   * Ranges [first, last].
   */
  chains: [number, number][];
  /**
   * In each chain.
   */
  draws: number;
  /**
   * Whether they are at shared steps, as to_arviz's are.
   */
  same_steps: boolean;
}
export interface Rights {
  write: boolean;
}
/**
 * What is null or left out stays as it is. Tags and the note replace the old ones.
 */
export interface RunChanges {
  config?: JsonValue;
  tags?: string[] | null;
  note?: string | null;
  name?: string | null;
  /**
   * The run keeps its other tags.
   */
  add_tags?: string[] | null;
  remove_tags?: string[] | null;
}
export interface RunDetail {
  config: JsonValue;
  /**
   * The config as dotted names and text, with every digit.
   */
  settings: [string, string][];
  note: string;
  git: Checkout | null;
  error: string | null;
  /**
   * What in stop_on ended it.
   */
  stop_reason: string | null;
  command: string[];
  versions: {
    [k: string]: string;
  };
  devices: string[];
  host: string;
  attempts: number;
  /**
   * By series.
   */
  described: {
    [k: string]: Description;
  };
  muted_findings: Scope[];
  id: string;
  name: string;
  status: "running" | "finished" | "failed" | "stopped" | "lost";
  /**
   * Seconds since 1970, by the client's clock.
   */
  started: number;
  updated: number;
  rows: number;
  /**
   * Rows for which the client had no room.
   */
  dropped: number;
  progress: {
    [k: string]: Progress;
  };
  /**
   * Why the run cannot be read or written.
   */
  trouble: string | null;
  /**
   * Whether files are lost; trouble says which.
   */
  damaged: boolean;
  tags: string[];
  /**
   * Whether it listens for a request to stop.
   */
  stoppable: boolean;
  /**
   * Whether it was asked to, and still runs.
   */
  stopping: boolean;
  /**
   * Empty unless the run is multi-host.
   */
  processes: ProcessState[];
  bars: BarDetail[];
  series: SeriesState[];
  /**
   * Step time, memory and compilations, as names and text.
   */
  system: [string, string][];
  layouts: SeriesLayout[];
}
export interface RunSummary {
  id: string;
  name: string;
  status: "running" | "finished" | "failed" | "stopped" | "lost";
  /**
   * Seconds since 1970, by the client's clock.
   */
  started: number;
  updated: number;
  rows: number;
  /**
   * Rows for which the client had no room.
   */
  dropped: number;
  progress: {
    [k: string]: Progress;
  };
  /**
   * Why the run cannot be read or written.
   */
  trouble: string | null;
  /**
   * Whether files are lost; trouble says which.
   */
  damaged: boolean;
  tags: string[];
}
export interface ServerHealth {
  status: string;
}
/**
 * The browser's only message: all the panels that it has on screen.
 */
export interface Subscription {
  panels: PanelRequest[];
}
export interface SweepHead {
  panel: number;
  reset: boolean;
  /**
   * The values in a cell.
   */
  stride: number;
  /**
   * How many of the series' rows the view has seen.
   */
  rows: number;
  /**
   * Whether more history follows.
   */
  loading: boolean;
  /**
   * In a tensor's picture, the most that a step has.
   */
  repeats: number;
  kind: "sweep";
  width: number;
  skips: boolean;
  /**
   * The first, and the one after the last.
   *
   * @minItems 2
   * @maxItems 2
   */
  elements: [number, number];
  /**
   * The elements in a value.
   */
  group: number;
  /**
   * Whether each value is followed by its place in its group.
   */
  placed: boolean;
}
export interface Table {
  estimates: Estimate[];
  /**
   * In the series.
   */
  elements: number;
  /**
   * Those that the query finds.
   */
  matches: number;
  /**
   * Of this page, among the matches.
   */
  offset: number;
  /**
   * The elements on a full page.
   */
  page: number;
  chains: number;
  /**
   * In each chain.
   */
  draws: number;
  /**
   * Whether only evenly spaced steps were used.
   */
  thinned: boolean;
  /**
   * Draws by which the chains were ragged.
   */
  left_out: number;
  ragged: Ragged | null;
  /**
   * Whether the warm-up is a series of its own.
   */
  marked: boolean;
  /**
   * Whether the draws are particles, resampled by weight.
   */
  particles: boolean;
  divergences: number | null;
  energy: Energy | null;
  /**
   * Whether R-hat is the nested one, for many chains.
   */
  nested: boolean;
  highest_r_hat: number;
  enough_ess: number;
}
