// A panel's copy of the server's reduction of its leaf. See docs/formats/feed.md.

import type { Head } from "../api";

/** All the cells that a chart has of one subject. */
export interface Picture<H extends Head = Head> {
  head: H;
  cells: Float64Array[];
}

/** New or changed cells, end to end. */
export interface Update {
  head: Head;
  cells: Float64Array;
}

const KEY_FIELDS = { lines: 4, band: 1, sweep: 1, histogram: 1, plane: 1 };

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
