// A panel's copy of the server's reduction of its leaf. See docs/formats/feed.md.

export interface Head {
  panel: number;
  kind: "lines" | "sweep" | "histogram" | "plane";
  rows: number;
  reset: boolean;
  stride: number;
  loading: boolean;
}

export interface LinesHead extends Head {
  width: number;
}

export interface TilesHead extends LinesHead {
  skips: boolean;
}

export interface SweepHead extends TilesHead {
  elements: [start: number, stop: number];
  group: number;
}

export interface PlaneHead extends Head {
  box: [top: number, bottom: number, left: number, right: number];
  group: [down: number, across: number];
  shape: [height: number, width: number, channels: number];
  step: number;
  versus?: number;
  first: number;
  previous: number;
  next: number;
  last: number;
}

export interface Picture<H extends Head = Head> {
  head: H;
  cells: Float64Array[];
}

export interface Update {
  head: Head;
  cells: Float64Array;
}

export function decode(message: ArrayBuffer): Update {
  const length = new DataView(message).getUint32(0, true);
  const head = JSON.parse(new TextDecoder().decode(new Uint8Array(message, 4, length)));
  return { head, cells: new Float64Array(message, 4 + length) };
}

const KEY_FIELDS = { lines: 4, sweep: 1, histogram: 1, plane: 1 };

/** Bounded by the number of bins, however long the run. */
export class Cells {
  private byKey = new Map<string, Float64Array>();

  apply({ head, cells }: Update): void {
    if (head.reset) this.byKey.clear();
    for (let start = 0; start < cells.length; start += head.stride) {
      const cell = cells.slice(start, start + head.stride);
      this.byKey.set(cell.subarray(0, KEY_FIELDS[head.kind]).join(), cell);
    }
  }

  all(): Float64Array[] {
    return [...this.byKey.values()];
  }
}
