import { adjust } from "../address";
import * as format from "../format";

export function Pager({
  offset,
  length,
  total,
}: {
  offset: number;
  length: number;
  total: number;
}) {
  if (!offset && total <= length) return null;
  const end = Math.min(offset + length, total);
  return (
    <p class="pager">
      <button
        type="button"
        disabled={!offset}
        onClick={() => adjust({ offset: Math.max(offset - length, 0) || null })}
      >
        Previous
      </button>
      {format.count(Math.min(offset + 1, end))} to {format.count(end)} of {format.count(total)}
      <button type="button" disabled={end >= total} onClick={() => adjust({ offset: end })}>
        Next
      </button>
    </p>
  );
}
