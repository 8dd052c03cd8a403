// What the charts of tensors share: pooled cells, the colour scale, and the choice of a repeat.

import { createContext } from "preact";
import { useContext, useLayoutEffect, useMemo } from "preact/hooks";
import { adjust, useAddress } from "../address";
import * as format from "../format";
import { NumberField } from "../parts/controls";
import { isDiverging, type Ramp } from "../plot/colours";
import { Store, useStore } from "../store";

/** A pooled cell is a group of elements. If `placed`, each value is followed by its index there. */
export function splitPooled(numbers: Float64Array, placed: boolean) {
  if (!placed) return { values: numbers };
  return {
    values: numbers.filter((_, i) => i % 2 === 0),
    places: numbers.filter((_, i) => i % 2 === 1),
  };
}

/** How far from zero each heatmap reaches, of those that have been on the screen. */
export type Magnitudes = Store<Record<string, number>>;

export const SharedRange = createContext<Magnitudes | undefined>(undefined);

const NOT_SHARED: Magnitudes = new Store({});

/** The ramp to draw with, in place of a heatmap's own. */
export function useSharedRamp(id: string, own: Ramp | undefined): Ramp | undefined {
  const shared = useContext(SharedRange);
  const reach = own && isDiverging(own) ? own.range[1] : 0;
  useLayoutEffect(() => {
    if (own && shared?.value[id] !== reach) shared?.set({ ...shared.value, [id]: reach });
  }, [shared, !own, reach]);
  const widest = Math.max(reach, ...Object.values(useStore(shared ?? NOT_SHARED)));
  return useMemo(() => (own && reach ? { ...own, range: [-widest, widest] } : own), [own, widest]);
}

const STOPS = 16;

export function ColourBar({ ramp }: { ramp?: Ramp }) {
  if (!ramp) return <div class="colour-bar" />;
  const stops = Array.from({ length: STOPS + 1 }, (_, i) => ramp.colour(i / STOPS));
  return (
    <div class="colour-bar">
      <i style={{ background: `linear-gradient(to top, ${stops.join()})` }} />
      <span class="high">{format.number(ramp.range[1], 3)}</span>
      <span class="low">{format.number(ramp.range[0], 3)}</span>
    </div>
  );
}

/** Without one, the last. */
export function useRepeat(): number | undefined {
  const repeat = useAddress().whole("repeat");
  return repeat === undefined ? undefined : Math.max(repeat, 0);
}

export function RepeatField({ head: { repeats } }: { head: { repeats: number } }) {
  const last = repeats - 1;
  const value = Math.min(useRepeat() ?? last, last);
  if (!last) return null;
  return (
    <span class="repeat">
      <NumberField
        label="Repeat"
        text="repeat"
        {...{ value }}
        min={0}
        max={last}
        onValue={(repeat) => adjust({ repeat: repeat ?? null })}
      />
      of 0 to {last}
    </span>
  );
}
