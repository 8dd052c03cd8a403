// A picture of a tensor shows one of the rows that a compiled call recorded at each step.

import { adjust, useAddress } from "../address";
import { NumberField } from "../parts/NumberField";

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
