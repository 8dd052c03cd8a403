import { adjust } from "../address";

export const EMPTY_ZOOM = "No rows in this zoom. Double-click to reset it.";

interface Props {
  problem?: string;
  busy: boolean;
  zoomed?: boolean;
}

/** In place of a chart that has nothing to draw. */
export function Blank({ problem, busy, zoomed }: Props) {
  if (problem) return <p class="blank bad">{problem}</p>;
  if (busy) return <p class="blank">Loading…</p>;
  if (!zoomed) return <p class="blank">No rows here. Try another chain.</p>;
  return (
    <p class="blank" onDblClick={() => adjust({ zoom: null })}>
      {EMPTY_ZOOM}
    </p>
  );
}
