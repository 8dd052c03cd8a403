import { useMemo } from "preact/hooks";
import { linkTo, useAddress, useKeyedField } from "../address";
import * as format from "../format";
import { type Entry, matching } from "../leaves";
import { ShowMore } from "../parts/controls";
import { viewOf } from "./views";

interface Branch {
  name: string;
  /** Its name, after those of the branches that it is in. */
  path: string;
  branches: Map<string, Branch>;
  entries: Entry[];
  size: number;
}

const ITEMS_AT_FIRST = 50;
/** With more leaves than this, a branch starts closed. */
const FEW = 40;

const newBranch = (name: string, path: string): Branch => ({
  name,
  path,
  branches: new Map(),
  entries: [],
  size: 0,
});
const lastName = (entry: Entry) => entry.fullName.split("/").at(-1) || entry.fullName;

function treeOf(entries: Entry[]): Branch {
  const root = newBranch("", "");
  for (const entry of entries) {
    let branch = root;
    for (const name of entry.fullName.split("/").slice(0, -1).filter(Boolean)) {
      branch.size++;
      const next = branch.branches.get(name) ?? newBranch(name, `${branch.path}${name}/`);
      branch.branches.set(name, next);
      branch = next;
    }
    branch.size++;
    branch.entries.push(entry);
  }
  return root;
}

export function Tree({ entries }: { entries: Entry[] }) {
  const query = useAddress().text("q") ?? "";
  // It changes far less often than the page around it.
  return useMemo(() => {
    const root = treeOf(matching(entries, query));
    return <Items key={query} branch={root} open={root.size <= FEW} />;
  }, [entries, query]);
}

function Items({ branch, open }: { branch: Branch; open: boolean }) {
  const address = useAddress();
  const alone = branch.branches.size === 1;
  return (
    <ul>
      <ShowMore
        id={`tree:${branch.path}`}
        items={branch.entries}
        first={ITEMS_AT_FIRST}
        noun="leaves"
        within="li"
      >
        {(entry) => (
          <li key={entry.id}>
            <a
              {...linkTo(viewOf(address, { view: "leaf", leaf: entry.id }))}
              aria-current={address.text("view") === "leaf" && address.text("leaf") === entry.id}
              title={`${entry.fullName} ${format.leafType(entry)}`}
            >
              <bdi>{lastName(entry)}</bdi>
              <span class="quiet">{entry.media ?? entry.shape.join("×")}</span>
            </a>
          </li>
        )}
      </ShowMore>
      <ShowMore
        id={`branches:${branch.path}`}
        items={[...branch.branches.values()]}
        first={ITEMS_AT_FIRST}
        noun="branches"
        within="li"
      >
        {(inner) => <Fold key={inner.name} branch={inner} open={open} alone={alone} />}
      </ShowMore>
    </ul>
  );
}

function Fold({ branch, open, alone }: { branch: Branch; open: boolean; alone: boolean }) {
  const [chosen, choose] = useKeyedField("fold", branch.path);
  const usual = open || alone;
  const shown = chosen ? chosen === "open" : usual;
  const other = shown ? "shut" : "open";
  return (
    <li>
      <button
        type="button"
        aria-expanded={shown}
        onClick={() => choose(shown === usual ? other : undefined)}
      >
        <bdi>{branch.name}</bdi>
        {!shown && <span class="quiet">{format.count(branch.size)}</span>}
      </button>
      {shown && <Items branch={branch} open={branch.size <= FEW} />}
    </li>
  );
}
