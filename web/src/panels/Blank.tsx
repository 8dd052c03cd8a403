/** In place of a chart that has nothing to draw. */
export function Blank({ problem, busy }: { problem?: string; busy: boolean }) {
  if (problem) return <p class="blank bad">{problem}</p>;
  return (
    <p class="blank">{busy ? "Loading…" : "No rows here. Try another chain, or reset the zoom."}</p>
  );
}
