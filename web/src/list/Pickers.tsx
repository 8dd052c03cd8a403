// Choosing the columns of the list, and the settings that runs are grouped by.

import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import { adjust, useAddress } from "../address";
import type { Listing } from "../api";
import { useQuery } from "../data/hooks";
import * as format from "../format";
import { Choice, Dialog } from "../parts/controls";
import { ALL_BUT_THE_SEED, choiceOf, titleOf } from "./choice";

const ASPECTS = ["last", "min", "max"];
const MOST_OFFERED = 100;
const SEVERAL = "several";
/** An empty list would stand for the usual columns. */
const NO_COLUMN = "none";

const flipped = (items: string[], item: string) =>
  items.includes(item) ? items.filter((each) => each !== item) : [...items, item];

interface PickerProps {
  title: string;
  onClose(): void;
  extra?: ComponentChildren;
  children(
    offer: (keys: string[], row: (key: string) => ComponentChildren) => ComponentChildren,
  ): ComponentChildren;
}

function Picker({ title, onClose, extra, children }: PickerProps) {
  const [filter, setFilter] = useState("");
  function offer(keys: string[], row: (key: string) => ComponentChildren) {
    const found = keys.filter((key) => titleOf(key).toLowerCase().includes(filter.toLowerCase()));
    const more = found.length - MOST_OFFERED;
    return (
      <ul>
        {found.slice(0, MOST_OFFERED).map((key) => (
          <li key={key}>{row(key)}</li>
        ))}
        {!found.length && <li class="quiet">None{filter && " has that in its name"}.</li>}
        {more > 0 && <li class="quiet">And {format.count(more)} more. Type a part of a name.</li>}
      </ul>
    );
  }
  return (
    <Dialog {...{ title, onClose }}>
      <form method="dialog">
        <h2>{title}</h2>
        <input
          type="search"
          aria-label="Filter"
          placeholder="Filter"
          onInput={({ currentTarget }) => setFilter(currentTarget.value)}
        />
        <div class="offers">{children(offer)}</div>
        <div class="controls answers">
          {extra}
          <button type="submit" class="primary">
            Done
          </button>
        </div>
      </form>
    </Dialog>
  );
}

interface CheckProps {
  text: string;
  label?: string;
  on: boolean;
  onFlip(): void;
}

const Check = ({ text, label, on, onFlip }: CheckProps) => (
  <label>
    <input type="checkbox" aria-label={label} checked={on} onChange={onFlip} /> <bdi>{text}</bdi>
  </label>
);

/** The keys of the columns that were chosen, or else of those that the server chose. */
function useColumns(page: Listing): string[] {
  const address = useAddress();
  const chosen = address.list("column").filter((key) => key !== NO_COLUMN);
  const usual = page.columns.map(({ key }) => key);
  return address.text("column") ? chosen : usual;
}

export function ColumnChoice({ page }: { page: Listing }) {
  const address = useAddress();
  const [open, setOpen] = useState(false);
  const params = { ...choiceOf(address, "q"), choices: true, limit: 1 };
  const { data } = useQuery("search", open ? params : undefined);
  const shown = useColumns(page);
  const grouped = address.list("group").length > 0;
  const hidden = page.differing.filter((key) => !page.columns.some((each) => each.key === key));

  function check(key: string, text: string) {
    const column = flipped(shown, key);
    const unsorted = address.text("order")?.replace(/^-/, "") === key && { order: null };
    const onFlip = () => adjust({ column: column.length ? column : NO_COLUMN, ...unsorted });
    return <Check {...{ text, onFlip }} label={titleOf(key)} on={shown.includes(key)} />;
  }

  return (
    <>
      <button type="button" onClick={() => setOpen(true)}>
        Columns
      </button>
      {hidden.length > 0 && !grouped && (
        <button
          type="button"
          class="switch"
          title={hidden.map(titleOf).join(", ")}
          onClick={() => adjust({ column: [...shown, ...hidden.slice(0, MOST_OFFERED)] })}
        >
          Show {format.plural(hidden.length, "more setting")} that{" "}
          {hidden.length > 1 ? "differ" : "differs"}
        </button>
      )}
      {open && (
        <Picker
          title="Columns"
          onClose={() => setOpen(false)}
          extra={
            <button type="button" onClick={() => adjust({ column: null })}>
              Reset
            </button>
          }
        >
          {(offer) =>
            data ? (
              <>
                <h3>Results</h3>
                {offer(data.results, (name) => [
                  <bdi class="offered">{name}</bdi>,
                  ASPECTS.map((aspect) => check(`${name}.${aspect}`, aspect)),
                ])}
                {data.figures.length > 0 &&
                  offer(data.figures, (name) => check(`${name}.last`, name))}
                {!grouped && <h3>Settings</h3>}
                {!grouped &&
                  offer([...new Set([...data.differing, ...data.settings])], (key) => [
                    check(key, titleOf(key)),
                    !data.differing.includes(key) && <span class="quiet">same in all</span>,
                  ])}
              </>
            ) : (
              <p class="quiet">Loading…</p>
            )
          }
        </Picker>
      )}
    </>
  );
}

/** `differing` are the keys of the settings that it offers. */
export function Grouping({ differing }: { differing: string[] }) {
  const group = useAddress().list("group");
  const [open, setOpen] = useState(false);
  const keys = [...new Set([...differing, "name", "tags", ...group])].filter(
    (key) => key !== ALL_BUT_THE_SEED,
  );
  const offered = keys.filter((key, at) => at < MOST_OFFERED || group.includes(key));
  const regroup = (group: string | string[] | null) => adjust({ group, offset: null, only: null });
  return (
    <>
      <Choice
        label="Group by"
        value={open ? SEVERAL : group.length > 1 ? "chosen" : (group[0] ?? "")}
        options={[
          ["", "nothing"],
          [ALL_BUT_THE_SEED, "all but the seed"],
          ...(group.length > 1 ? [["chosen", group.map(titleOf).join(", ")] as const] : []),
          ...offered.map((key) => [key, titleOf(key)] as const),
          [SEVERAL, "several settings…"],
        ]}
        onValue={(key) => (key === SEVERAL ? setOpen(true) : regroup(key))}
      />
      {open && (
        <Picker title="Group by" onClose={() => setOpen(false)}>
          {(offer) =>
            offer(keys, (key) => (
              <Check
                text={titleOf(key)}
                on={group.includes(key)}
                onFlip={() =>
                  regroup(flipped(group, key).filter((each) => each !== ALL_BUT_THE_SEED))
                }
              />
            ))
          }
        </Picker>
      )}
    </>
  );
}
