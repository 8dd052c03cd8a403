import { useAddress } from "../address";
import { CHAINS_AT_ONCE } from "../chains";
import { Bands, Overlays } from "../comparison/charts";
import { Differences } from "../comparison/Differences";
import { Fits } from "../comparison/Fits";
import { useQuery } from "../data/hooks";
import * as format from "../format";
import { choiceOf, nounOf } from "../list/choice";
import { Grouping } from "../list/Pickers";
import { Notice, QueryError } from "../parts/notices";

const REFRESH_MS = 2000;

/** The runs that the address names, or else those that its search finds. */
export function Comparison() {
  const address = useAddress();
  const [id, group] = [address.list("compare"), address.list("group")];
  const choice = { ...(id.length ? { id } : choiceOf(address, "runs")), group };
  const order = address.text("order") ?? "";
  const params = { ...choice, order, column: address.list("column") };
  const { data: contrast, error } = useQuery("comparison", params, () => REFRESH_MS);

  if (!contrast) return error ? <QueryError error={error} /> : <p class="quiet">Loading…</p>;
  const { groups, missing, problem, results } = contrast;
  const keys = groups.flatMap(({ ids }) => ids);
  const count = keys.length;
  const grouped = groups.some(({ key, ids }) => key !== ids[0]);
  return (
    <>
      <QueryError error={error} />
      <header class="heading">
        <h1>
          Comparing {format.plural(count, count ? nounOf(keys) : "run")}
          {grouped && ` in ${format.plural(groups.length, "group")}`}
        </h1>
        <Grouping differing={contrast.differing} />
      </header>
      {missing.length > 0 && (
        <Notice>
          Left out, as deleted or not in this store: <bdi>{missing.join(", ")}</bdi>.
        </Notice>
      )}
      {problem && <Notice bad>{problem}</Notice>}
      {count > 0 && (
        <>
          <Differences {...{ contrast, grouped, order }} />
          <Fits {...{ contrast, choice }} />
          {grouped || contrast.sweeps || count > CHAINS_AT_ONCE ? (
            <Bands {...{ contrast, choice }} />
          ) : (
            <Overlays runs={groups} results={results} />
          )}
        </>
      )}
      {!count && !problem && <p class="blank">No run is left to compare. Go back to the list.</p>}
    </>
  );
}
