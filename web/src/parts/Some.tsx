import type { ComponentChildren } from "preact";
import { useKeptField } from "../address";
import * as format from "../format";

interface Props<T> {
  /** Names it in the address, where a page has several lists of one noun. */
  id?: string;
  items: T[];
  first: number;
  /** So many are shown in any case. */
  least?: number;
  noun: string;
  /** The element around the button, where its parent needs one. */
  within?: "li";
  children(item: T): ComponentChildren;
}

/** The first few of a list that may be very long, and a button for more. */
export function Some<T>({ id, items, first, least = 0, noun, within: Within, children }: Props<T>) {
  const [asked, setShown] = useKeptField("more", id ?? noun);
  const shown = Math.max(asked.whole("value") ?? 0, first, least);
  const hidden = items.length - shown;
  const more = (
    <button type="button" class="more" onClick={() => setShown(2 * shown)}>
      Show {format.count(Math.min(shown, hidden))} more{" "}
      {hidden > shown && `of ${format.count(hidden)} `}
      {noun}
    </button>
  );
  return (
    <>
      {items.slice(0, shown).map(children)}
      {hidden > 0 && (Within ? <Within>{more}</Within> : more)}
    </>
  );
}
