// What the page and the server say to each other. The types are generated from the server's
// models; the names below are for parts of those that have none there.

import type {
  BandHead,
  HistogramHead,
  LinesHead,
  PanelRequest,
  Plane,
  PlaneHead,
  RunSummary,
  SeriesState,
  StoredLeaf,
  Sweep,
  SweepHead,
  Trace,
} from "./types";

export type * from "./types";

type OfMedia = "kind" | "channel_axis" | "fps";
/** What every leaf has. The rest is left out unless it is text, a table, an image or a video. */
export type Leaf = Omit<StoredLeaf, OfMedia>;
export type MediaKind = NonNullable<StoredLeaf["kind"]>;
export type Status = RunSummary["status"];
export type ChainRanges = SeriesState["chains"];
export type Subject = PanelRequest["subject"];
export type Head = LinesHead | BandHead | SweepHead | HistogramHead | PlaneHead;
export type Part = NonNullable<Subject["part"]>;
export type Pooling = NonNullable<Sweep["pooling"]>;
/** Top, bottom, left and right. */
export type Box = NonNullable<Plane["box"]>;
/** From low to high. */
export type Range = NonNullable<Trace["window"]>;
