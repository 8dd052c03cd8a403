// Progress bars, for a run's page and for the list.

import { useState } from "preact/hooks";
import type { BarDetail, Progress, RunState } from "../api";
import { chainColour } from "../chains";
import * as format from "../format";

export function Meter({ done, total, chain }: Progress & { chain?: number }) {
  if (total === null) return <span />;
  const style = chain === undefined ? undefined : { color: `var(${chainColour(chain)})` };
  return <progress aria-label="Done" value={done} max={Math.max(total, 1)} style={style} />;
}

export const fraction = ({ done, total }: Progress) =>
  total === null ? format.count(done) : `${format.count(done)} / ${format.count(total)}`;

/** Such as a notebook's frame, which has no room to spare. */
const SHORT_PAGE = 640;

const share = ({ done, total }: Progress) => (total ? done / total : 1);

/** The one bar for a run in a list. Sequential chains leave warm-up and sampling both unfinished. */
export function furthestBehind(bars: Progress[]): Progress | undefined {
  const going = bars.filter(({ done, total }) => done !== total);
  return going.toSorted((a, b) => share(a) - share(b))[0] ?? bars.at(-1);
}

const isDone = ({ chains, in_turn }: BarDetail) =>
  (in_turn ? [in_turn] : chains).every(({ done, total }) => done === total);

/** Each bar as a whole, above all its chains, which are folded away once the run has ended. */
export function ProgressBars({ state, running }: { state: RunState; running: boolean }) {
  const [opened] = useState(running && innerHeight > SHORT_PAGE);
  return (
    <details class="progress" open={opened}>
      <summary>
        {Object.entries(state.progress).map(([name, bar]) => (
          <span key={name} class="meter">
            <bdi>{name}</bdi>
            <Meter {...bar} />
            {fraction(bar)}
          </span>
        ))}
      </summary>
      <Bars bars={state.bars} running={running} />
    </details>
  );
}

function Bars({ bars, running }: { bars: BarDetail[]; running: boolean }) {
  return (
    // biome-ignore lint/a11y/noNoninteractiveTabindex: it scrolls
    <section class="bars" aria-label="Progress" tabIndex={0}>
      {bars
        .toSorted((a, b) => +isDone(a) - +isDone(b))
        .map(({ name, chains, chain_count, in_turn }) => (
          <>
            {in_turn && (
              <Row
                name={name}
                part={`all ${in_turn.turns} chains`}
                running={running}
                {...in_turn}
              />
            )}
            {chains.map((bar) => (
              <Row
                key={`${bar.chain} ${name}`}
                name={name}
                part={(chain_count > 1 || in_turn) && `chain ${bar.chain}`}
                running={running}
                {...bar}
              />
            ))}
            {chain_count > chains.length && (
              <p class="quiet">and {format.plural(chain_count - chains.length, "more chain")}</p>
            )}
          </>
        ))}
    </section>
  );
}

interface RowProps extends Progress {
  name: string;
  part: string | false | null;
  rate: number | null;
  chain?: number;
  running: boolean;
}

function Row({ name, part, done, total, rate, chain, running }: RowProps) {
  return (
    <div class="bar">
      <span class="name">
        <bdi>{name}</bdi> {part && <span class="quiet">{part}</span>}
      </span>
      <Meter done={done} total={total} chain={chain} />
      <span class="fraction">{fraction({ done, total })}</span>
      <span class="quiet rate">{rate ? format.rate(rate) : ""}</span>
      <span class="quiet left">
        {total !== null && done >= total
          ? "done"
          : running && total && rate && `${format.duration((total - done) / rate)} left`}
      </span>
    </div>
  );
}
