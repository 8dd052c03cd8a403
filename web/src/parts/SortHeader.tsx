import { adjust } from "../address";

interface Props {
  name: string;
  /** The key that the table is sorted by, after a minus if it falls. */
  order: string;
  text: string;
  title?: string;
  class?: string;
  /** Whether the first click puts the greatest first. */
  falls?: boolean;
  /** Whether the order reaches over all pages, and so starts again at the first. */
  paged?: boolean;
}

export function SortHeader({ name, order, text, title, falls, paged, ...rest }: Props) {
  const sorted = ({ [name]: "ascending", [`-${name}`]: "descending" } as const)[order];
  const next = (sorted ? sorted === "ascending" : falls) ? `-${name}` : name;
  return (
    <th scope="col" aria-sort={sorted} {...rest}>
      <button
        type="button"
        title={title}
        onClick={() => adjust({ order: next, ...(paged && { offset: null }) })}
      >
        <bdi>{text}</bdi>
      </button>
    </th>
  );
}
