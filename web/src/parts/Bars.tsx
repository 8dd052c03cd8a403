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

const isDone = ({ chains }: BarDetail) => chains.every(({ done, total }) => done === total);

/** Each bar's slowest chain, above all the chains, which are folded away once the run has ended. */
export function Progresses({ state }: { state: RunState }) {
  const running = state.status === "running";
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
        .map(({ name, chains, chain_count }) => (
          <>
            {chains.map(({ chain, done, total, rate }) => (
              <div class="bar" key={`${chain} ${name}`}>
                <span class="name">
                  <bdi>{name}</bdi> {chain_count > 1 && <span class="quiet">chain {chain}</span>}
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
            ))}
            {chain_count > chains.length && (
              <p class="quiet">and {format.plural(chain_count - chains.length, "more chain")}</p>
            )}
          </>
        ))}
    </section>
  );
}
