// The server's JSON, as monitor_server/summaries.py defines it.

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

export interface RunsPage {
  runs: RunSummary[];
  total: number;
  next: number | null;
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

export interface RunState extends RunSummary {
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

const TIMEOUT_MS = 15_000;

export async function getJson<T>(path: string): Promise<T> {
  const response = await fetch(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  return response.json();
}
