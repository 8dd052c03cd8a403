import type { Bar, Progress } from "../api";
import { chainColour } from "../chains";
import * as format from "../format";

export function Meter({ done, total, chain }: Progress & { chain?: number }) {
  if (total === null) return <span />;
  const style = chain === undefined ? undefined : { color: `var(${chainColour(chain)})` };
  return <progress value={done} max={Math.max(total, 1)} style={style} />;
}

export const fraction = ({ done, total }: Progress) =>
  total === null ? format.count(done) : `${format.count(done)} / ${format.count(total)}`;

export function Bars({ bars, running }: { bars: Bar[]; running: boolean }) {
  return (
    <section class="bars" aria-label="Progress">
      {bars.map(({ name, chains, chain_count }) => (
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
