import type { ComponentChildren } from "preact";
import { useAddress } from "../address";
import { Some } from "../parts/Some";

const AT_FIRST = 24;

interface Props<T> {
  items: T[];
  loading?: boolean;
  /** Whether each has many lines, and so needs more room. */
  crowded?: boolean;
  children(item: T): ComponentChildren;
}

/** The charts of a comparison. */
export function Cards<T>({ items, loading, crowded, children }: Props<T>) {
  const searched = useAddress().text("q");
  if (!items.length && !loading) {
    return (
      <p class="blank">
        {searched ? "No leaf has all those words in its name." : "These runs have nothing to draw."}
      </p>
    );
  }
  return (
    <div class={crowded ? "cards overlays crowded" : "cards overlays"}>
      <Some items={items} first={AT_FIRST} noun="leaves">
        {children}
      </Some>
    </div>
  );
}
