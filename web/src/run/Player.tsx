import { useEffect, useState } from "preact/hooks";
import { adjust } from "../address";
import type { PlaneHead } from "../api";
import { NumberField } from "../parts/NumberField";

const PAUSE_MS = 120;
/** A long run plays in about this many pictures. */
const PICTURES = 200;

interface Props {
  head: PlaneHead;
  /** Undefined while it follows the newest row. */
  step?: number;
  versus?: number;
  busy: boolean;
}

export function Player({ head, step, versus, busy }: Props) {
  const [playing, setPlaying] = useState(false);
  const { first, last, previous, next } = head;

  // The next step is asked for only once this one shows, so a slow server slows the film.
  useEffect(() => {
    if (!playing || busy) return;
    if (step === undefined || head.step === last) return setPlaying(false);
    const onward = Math.max(next, step + Math.floor((last - first) / PICTURES));
    const timer = setTimeout(() => adjust({ step: Math.min(onward, last) }), PAUSE_MS);
    return () => clearTimeout(timer);
  }, [playing, busy, step]);

  function go(step: number | undefined): void {
    setPlaying(false);
    adjust({ step });
  }

  function play(): void {
    if (!playing && (step === undefined || head.step === last)) adjust({ step: first });
    setPlaying(!playing);
  }

  return (
    <div class="controls player">
      <button type="button" class="play" onClick={play}>
        {playing ? "Pause" : "Play"}
      </button>
      <input
        type="range"
        aria-label="Step slider"
        min={first}
        max={last}
        value={step ?? last}
        onInput={({ currentTarget }) => go(currentTarget.valueAsNumber)}
        onKeyDown={(event) => {
          // To the next row, which may be many steps away.
          const to = { ArrowLeft: previous, ArrowDown: previous, ArrowRight: next, ArrowUp: next }[
            event.key
          ];
          if (to === undefined) return;
          event.preventDefault();
          go(to);
        }}
      />
      <NumberField
        label="Step"
        value={busy ? (step ?? head.step) : head.step}
        neighbours={[previous, next]}
        onValue={go}
      />
      <button
        type="button"
        aria-pressed={step === undefined}
        onClick={() => go(step === undefined ? head.step : undefined)}
      >
        Follow live
      </button>
      <NumberField
        label="Minus step"
        placeholder="none"
        value={versus === undefined || busy ? versus : (head.versus ?? versus)}
        neighbours={head.versus === null ? [previous, previous] : head.around_versus}
        onValue={(versus) => adjust({ versus })}
      />
    </div>
  );
}
