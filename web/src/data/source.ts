// Where the page's data comes from. main.tsx provides one Source, and all else gets it by a hook.

import { createContext } from "preact";
import type {
  BinnedRun,
  Contrast,
  Describing,
  FeedMessage,
  Fit,
  GroupCurves,
  Layers,
  Listing,
  Media,
  Muting,
  Plots,
  Report,
  Rights,
  RunChanges,
  RunDetail,
  SeriesLayout,
  Subject,
  Table,
  Trace,
} from "../api";
import type { Update } from "./cells";

export interface Source {
  /** Starts to follow a run. Calls `onChange` whenever the feed's `view` has changed. */
  follow(run: string, onChange: () => void): Feed;
  query<Name extends QueryName>(name: Name, params: Params<Name>): Promise<Answer<Name>>;
  /** Asked while a query is slow, to tell a busy source from one that is gone. */
  isAlive(): Promise<boolean>;
  /** The address of one chain of a leaf as a .npy file, at one step or at all. */
  leafFile(params: {
    run: string;
    folder: string;
    leaf: number;
    chain: number;
    step?: number;
  }): string;
  /** Every row of a line, as CSV without headings. A source that has only pictures has none. */
  lineRows?(params: { run: string; name: string } & Trace): Promise<Blob>;
  /** The address of a run's report. */
  reportFile?(run: string): string;
  /** A source that cannot change runs has none. */
  edits?: Edits;
}

/** One run, kept up to date. */
export interface Feed {
  readonly runId: string;
  readonly view: FeedView;
  /** Returns the function that ends the subscription. */
  subscribe(subscriber: Subscriber): () => void;
  close(): void;
}

/** The latest of each part of a run's state. */
export interface FeedView extends Partial<Omit<FeedMessage, "failure">> {
  connection: "connecting" | "open" | "broken";
  layouts: SeriesLayout[];
}

/** A chart that wants the cells of a subject. */
export interface Subscriber {
  subject: Subject;
  onUpdate(update: Update): void;
  onFailure(problem: string): void;
}

/** Which runs, by their ids or by a search, and how they are grouped. */
export interface RunChoice {
  id?: string[];
  query?: string;
  status?: string;
  /** Of the search's dates, in minutes east of UTC. */
  zone?: number;
  group?: string[];
  /** Whether a sweep's lanes stand for it. */
  by_chain?: boolean;
}

interface Columns {
  order?: string;
  column?: string[];
}

/** Which rows of a run are the draws. */
interface DrawsChoice {
  run: string;
  folder: string;
  warmup?: number;
  all_chains?: boolean;
  /** In a sweep, a lane of the group that is meant. */
  lane?: number;
}

interface Element {
  leaf?: number;
  element?: number;
}

/** What can be asked: the parameters of each query, and its answer. */
interface Queries {
  rights: [object, Rights];
  openapi: [object, object];
  bin: [object, BinnedRun[]];
  search: [
    RunChoice & Columns & { offset?: number; limit: number; choices?: boolean; everyone?: boolean },
    Listing,
  ];
  comparison: [RunChoice & Columns, Contrast];
  curves: [
    RunChoice & { result: string; axis: string; start?: number; end?: number; smoothing: number },
    GroupCurves,
  ];
  fits: [RunChoice, Fit[]];
  detail: [{ run: string }, RunDetail];
  layers: [{ run: string; folder: string; chain: number; start?: number; end?: number }, Layers];
  media: [
    {
      run: string;
      folder: string;
      leaf: number;
      chain: number;
      step?: number;
      repeat?: number;
      large?: boolean;
    },
    Media,
  ];
  health: [{ run: string; warmup?: number }, Report];
  estimates: [DrawsChoice & Element & { order?: string; query?: string; offset?: number }, Table];
  plots: [
    DrawsChoice & Element & { other_leaf?: number; other_element?: number; first_chain?: number },
    Plots,
  ];
}

export type QueryName = keyof Queries;
export type Params<Name extends QueryName> = Queries[Name][0];
export type Answer<Name extends QueryName> = Queries[Name][1];

/** The changes that can be made to a run. Feeds and later queries show their results. */
export interface Edits {
  change(run: string, changes: RunChanges): Promise<unknown>;
  describe(run: string, description: Describing): Promise<unknown>;
  mute(run: string, muting: Muting): Promise<unknown>;
  stop(run: string): Promise<unknown>;
  moveToBin(run: string): Promise<unknown>;
  restore(run: string): Promise<unknown>;
  purge(run: string): Promise<unknown>;
}

/** The source answered, and said why not. */
export class Refusal extends Error {}

/** The source will never have it, so nothing may stand in for it meanwhile. */
export class LeftOut extends Refusal {}

/** The source answered, but does not know this browser's token. */
export class Unauthorized extends Error {}

export const SourceContext = createContext<Source | undefined>(undefined);
