// From a scalar's cells to the points of its lines.

export interface Span {
  first: number;
  last: number;
  low: number;
  high: number;
  final: number;
  count: number;
  nonFinite: number;
}

export interface Trace {
  chain: number;
  attempt: number;
  spans: Span[];
}

export function traces(cells: Float64Array[]): Trace[] {
  const found = new Map<string, Trace>();
  for (const cell of cells) {
    const [chain = 0, attempt = 0, , first = 0, last = 0, ...rest] = cell;
    const [low = 0, high = 0, final = 0, count = 0, nonFinite = 0] = rest;
    const key = `${chain},${attempt}`;
    const trace = found.get(key) ?? { chain, attempt, spans: [] };
    found.set(key, trace);
    trace.spans.push({ first, last, low, high, final, count, nonFinite });
  }
  for (const trace of found.values()) trace.spans.sort((a, b) => a.first - b.first);
  return [...found.values()].sort((a, b) => a.chain - b.chain || a.attempt - b.attempt);
}

/** Both extremes of every span, and a gap where nothing was finite. */
export function points({ spans }: Trace): [number[], (number | null)[]] {
  const xs: number[] = [];
  const ys: (number | null)[] = [];
  for (const { first, last, low, high, final } of spans) {
    if (Number.isNaN(low) || (low === high && first === last)) {
      xs.push(last);
      ys.push(Number.isNaN(low) ? null : low);
    } else {
      // The chart needs distinct x, also where one step was recorded twice.
      xs.push(first, first === last ? last + 0.001 : last);
      ys.push(...(final - low < high - final ? [high, low] : [low, high]));
    }
  }
  return [xs, ys];
}

export function nearest({ spans }: Trace, step: number): Span | undefined {
  const distance = (span: Span) => Math.abs((span.first + span.last) / 2 - step);
  return spans.reduce<Span | undefined>(
    (best, span) => (best && distance(best) <= distance(span) ? best : span),
    undefined,
  );
}
