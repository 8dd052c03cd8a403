// Lets the signed heatmaps of a series use one range, so that their colours can be compared.

import { createContext } from "preact";
import { useContext, useLayoutEffect, useMemo } from "preact/hooks";
import { isDiverging, type Ramp } from "../plot/colours";
import { Store, useStore } from "../store";

/** How far from zero each heatmap reaches, of those that have been on the screen. */
export type Reaches = Store<Record<string, number>>;

export const SharedRange = createContext<Reaches | undefined>(undefined);

const NOT_SHARED: Reaches = new Store({});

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
