import { useState } from "preact/hooks";
import type { Layout, SeriesState } from "../api";
import { CHAINS_AT_ONCE, chainsAround, countChains } from "../chains";
import * as format from "../format";
import type { Feed } from "../live/feed";
import { Panel } from "../panels/Panel";

const LEAVES_AT_FIRST = 24;

export function SeriesSection(props: { feed: Feed; layout: Layout; state: SeriesState }) {
  const { feed, layout, state } = props;
  const [position, setPosition] = useState(0);
  const [shown, setShown] = useState(LEAVES_AT_FIRST);
  const total = countChains(state.chains);
  const chains = chainsAround(state.chains, position);
  const chain = chains[position % CHAINS_AT_ONCE] ?? 0;
  const hidden = layout.leaves.length - shown;

  return (
    <section class={`series span-${Math.min(layout.leaves.length, 3)}`} aria-label={layout.name}>
      <header>
        <h2>
          <bdi>{layout.name}</bdi>
        </h2>
        <span class="quiet">
          {format.plural(state.rows, "row")}
          {total > 1 && ` · ${format.plural(total, "chain")}`}
          {total > CHAINS_AT_ONCE && `, showing ${chains[0]} to ${chains.at(-1)}`}
        </span>
        {(total > CHAINS_AT_ONCE || (total > 1 && layout.leaves.some(isTensor))) && (
          <label class="chooser">
            <span class="quiet">chain {chain}</span>
            <input
              type="range"
              aria-label="Chain"
              max={total - 1}
              value={position}
              onInput={(event) => setPosition(event.currentTarget.valueAsNumber)}
            />
          </label>
        )}
      </header>
      {layout.leaves.length === 0 && (
        <p class="quiet">This pytree has no leaves, so only its steps are recorded.</p>
      )}
      {layout.leaves.slice(0, shown).map((leaf, index) => (
        <Panel
          key={index}
          {...{ feed, index, leaf, chains, chain }}
          folder={layout.folder}
          title={leaf.path || layout.name}
          manyChains={total > 1}
        />
      ))}
      {hidden > 0 && (
        <button type="button" onClick={() => setShown(2 * shown)}>
          Show {format.count(Math.min(shown, hidden))} more of {format.count(hidden)} leaves
        </button>
      )}
    </section>
  );
}

const isTensor = ({ shape }: { shape: number[] }) => shape.some((size) => size > 1);
