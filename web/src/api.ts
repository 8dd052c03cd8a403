// The server's JSON, as its /openapi.json defines it.

export type Status = "running" | "finished" | "failed" | "stopped" | "lost";

export interface Progress {
  done: number;
  total: number | null;
}

export interface RunSummary {
  id: string;
  name: string;
  status: Status;
  started: number;
  updated: number;
  rows: number;
  dropped: number;
  progress: Record<string, Progress>;
  trouble: string | null;
}

export interface Finding {
  kind: string;
  title: string;
  text: string;
  advice: string;
  evidence: {
    folder: string;
    leaf: number | null;
    element: number | null;
    chain: number | null;
    step: number | null;
    until: number | null;
  } | null;
}

export interface Report {
  findings: Finding[];
  complete: boolean;
  notes: string[];
}

export interface Listing {
  runs: (RunSummary & { settings: Record<string, string> })[];
  columns: string[];
  matches: number;
  total: number;
  health: Record<string, Report>;
}

export interface Bar {
  name: string;
  chain_count: number;
  chains: (Progress & { chain: number; rate: number | null })[];
}

export type ChainRanges = [first: number, last: number][];

export interface SeriesState {
  folder: string;
  rows: number;
  chains: ChainRanges;
}

export interface Process {
  index: number;
  host: string;
  rows: number;
  connected: boolean;
  lag: number;
}

export interface RunState extends RunSummary {
  stoppable: boolean;
  stopping: boolean;
  processes: Process[];
  cost: number | null;
  bars: Bar[];
  series: SeriesState[];
}

export interface RunInfo {
  config: unknown;
  error: string | null;
  command: string[];
  versions: Record<string, string>;
  devices: string[];
  host: string;
  attempts: number;
}

export interface Leaf {
  path: string;
  dtype: string;
  shape: number[];
  original: string | null;
}

export interface Layout {
  folder: string;
  name: string;
  leaves: Leaf[];
}

type Fields = Record<string, string | number | null | undefined>;

export function withQuery(path: string, fields: Fields): string {
  const given = Object.entries(fields).filter(([, value]) => value != null);
  const query = new URLSearchParams(given.map(([name, value]) => [name, String(value)]));
  return given.length ? `${path}?${query}` : path;
}

export const runPage = (id: string) => `runs/${encodeURIComponent(id)}`;
export const runRoute = (id: string, rest = "") => `api/${runPage(id)}${rest}`;

/** The server answered, and said why not. */
export class Refusal extends Error {}

const TIMEOUT_MS = 60_000;

export async function request(path: string, method = "GET", body?: unknown): Promise<Response> {
  const response = await fetch(path, {
    method,
    signal: AbortSignal.timeout(TIMEOUT_MS),
    ...(body
      ? { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } }
      : {}),
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  if (!detail) throw new Error(`The server answered ${response.status}. Reload the page.`);
  throw new Refusal(typeof detail === "string" ? detail : `${detail[0]?.msg}.`);
}
