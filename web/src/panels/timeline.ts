// What all charts over time share: their axis, zoom, smoothing and cursor.

import { adjust, useAddress } from "../address";
import type { Range } from "../api";
import { extent } from "../plot/axes";
import { Store, useStore } from "../store";

export type AxisName = "step" | "time";

export const BINS = { card: 512, wide: 1024 };

const NARROWEST = { step: 4, time: 1e-3 };
const cursor = new Store<{ axis: AxisName; at: number } | undefined>(undefined);

export function useTimeline() {
  const address = useAddress();
  const axis: AxisName = address.text("x") === "time" ? "time" : "step";
  const [smoothing = 0] = address.numbers("smooth") ?? [];
  return {
    axis,
    /** The full name of the scalar that is drawn across in place of the step. */
    against: axis === "step" ? address.text("against") : undefined,
    /** Whether a line chart shows the mean of its chains in place of each. */
    banded: address.text("mean") === "chains",
    window: address.range("zoom"),
    smoothing: Math.min(Math.max(smoothing, 0), 0.999),
  };
}

/** The range of an axis that has these places, when it is not zoomed. */
export function reachOf(places: number[]): Range {
  const [low, high] = extent(places) ?? [0, 0];
  return low < high ? [low, high] : [low - 1, high + 1];
}

export function zoomTo(axis: AxisName, range?: Range): void {
  if (!range) {
    adjust({ zoom: null });
    return;
  }
  const room = Math.max(0, NARROWEST[axis] - (range[1] - range[0])) / 2;
  const unit = axis === "step" ? 1 : 1e4;
  const ends = [Math.floor((range[0] - room) * unit), Math.ceil((range[1] + room) * unit)];
  adjust({ x: axis === "time" ? axis : null, zoom: ends.map((end) => end / unit) });
}

export function useCursor(axis: AxisName): number | undefined {
  const shared = useStore(cursor);
  return shared?.axis === axis ? shared.at : undefined;
}

export function pointAt(axis: AxisName, at: number | undefined): void {
  cursor.set(at === undefined ? at : { axis, at: axis === "step" ? Math.round(at) : at });
}
