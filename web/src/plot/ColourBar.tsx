import * as format from "../format";
import type { Ramp } from "./colours";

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
