// The fields, buttons and lists that every page uses.

import type { ComponentChildren, TargetedEvent } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { adjust, useAddress, useKeyedAddress } from "../address";
import * as format from "../format";

interface ChoiceProps {
  label: string;
  /** The words before it, if not its label. */
  text?: string;
  value: string | number;
  options: (readonly [value: string | number, text: string])[];
  onValue(value: string): void;
}

export function Choice({ label, text = label, value, options, onValue }: ChoiceProps) {
  return (
    <label class="field">
      {text}
      <select
        aria-label={label}
        value={value}
        onChange={({ currentTarget }) => onValue(currentTarget.value)}
      >
        {options.map(([value, text]) => (
          <option key={value} value={value}>
            {text}
          </option>
        ))}
      </select>
    </label>
  );
}

interface NumberFieldProps {
  label: string;
  /** The words before it, if not its label. */
  text?: string;
  value: number | undefined;
  placeholder?: string;
  min?: number;
  max?: number;
  fractions?: boolean;
  /** Where its arrows lead, down and up, if not to the next whole numbers. */
  neighbours?: [number, number];
  onValue(value: number | undefined): void;
}

/** Whether input came from the field's own buttons with arrows. Only Firefox gives it a type. */
const isStepping = (event: Event) =>
  !(event instanceof InputEvent) || event.inputType === "insertReplacementText";

/** Takes effect on Enter or on leaving it. While the user is in it, a live page leaves it alone. */
export function NumberField(props: NumberFieldProps) {
  const { label, text = label, value, fractions, neighbours, onValue, ...limits } = props;
  const [held, setHeld] = useState<string>();
  const shown = held ?? value ?? "";
  const hold = ({ currentTarget }: TargetedEvent<HTMLInputElement>) => setHeld(currentTarget.value);

  function move(input: HTMLInputElement, up: boolean): void {
    const to = neighbours?.[+up];
    input.value = String(to);
    setHeld(undefined);
    onValue(to);
  }

  return (
    <label class="field">
      {text}
      <input
        type="number"
        aria-label={label}
        step={fractions ? "any" : 1}
        {...limits}
        value={shown}
        onFocus={hold}
        onKeyDown={(event) => {
          if (!neighbours || !["ArrowDown", "ArrowUp"].includes(event.key)) return;
          event.preventDefault();
          move(event.currentTarget, event.key === "ArrowUp");
        }}
        onInput={(event) => {
          const input = event.currentTarget;
          if (neighbours && isStepping(event)) move(input, input.valueAsNumber > +shown);
          else hold(event);
        }}
        onBlur={() => setHeld(undefined)}
        onChange={({ currentTarget: input }) => {
          if (!input.reportValidity()) return;
          onValue(input.value ? input.valueAsNumber : undefined);
          if (input.value) setHeld(undefined);
        }}
      />
    </label>
  );
}

export function Search({ label, placeholder = label }: { label: string; placeholder?: string }) {
  return (
    <input
      type="search"
      aria-label={label}
      placeholder={placeholder}
      maxLength={500}
      value={useAddress().text("q") ?? ""}
      onInput={({ currentTarget }) => adjust({ q: currentTarget.value, offset: null })}
    />
  );
}

interface SortHeaderProps {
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
  /** For a table that keeps its order elsewhere than in the address's `order`. */
  onOrder?(order: string): void;
}

export function SortHeader(props: SortHeaderProps) {
  const { name, order, text, title, falls, paged, onOrder, ...rest } = props;
  const sorted = ({ [name]: "ascending", [`-${name}`]: "descending" } as const)[order];
  const next = (sorted ? sorted === "ascending" : falls) ? `-${name}` : name;
  return (
    <th scope="col" aria-sort={sorted} {...rest}>
      <button
        type="button"
        title={title}
        onClick={() =>
          onOrder ? onOrder(next) : adjust({ order: next, ...(paged && { offset: null }) })
        }
      >
        <bdi>{text}</bdi>
      </button>
    </th>
  );
}

export function Pager({
  offset,
  length,
  total,
  onOffset = (offset) => adjust({ offset }),
}: {
  offset: number;
  length: number;
  total: number;
  onOffset?(offset?: number): void;
}) {
  if (!offset && total <= length) return null;
  const end = Math.min(offset + length, total);
  return (
    <p class="pager">
      <button
        type="button"
        disabled={!offset}
        onClick={() => onOffset(Math.max(offset - length, 0) || undefined)}
      >
        Previous
      </button>
      {format.count(Math.min(offset + 1, end))} to {format.count(end)} of {format.count(total)}
      <button type="button" disabled={end >= total} onClick={() => onOffset(end)}>
        Next
      </button>
    </p>
  );
}

interface ShowMoreProps<T> {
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
export function ShowMore<T>({
  id,
  items,
  first,
  least = 0,
  noun,
  within: Within,
  children,
}: ShowMoreProps<T>) {
  const [asked, setShown] = useKeyedAddress("more", id ?? noun);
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

interface RowSliderProps extends Record<"first" | "previous" | "value" | "next" | "last", number> {
  go(step: number): void;
}

/** Its arrow keys lead to the next row, which may be many steps away. */
export function RowSlider({ first, previous, next, last, value, go }: RowSliderProps) {
  return (
    <input
      type="range"
      aria-label="Step slider"
      min={first}
      max={last}
      value={value}
      onInput={({ currentTarget }) => go(currentTarget.valueAsNumber)}
      onKeyDown={(event) => {
        const to = { ArrowLeft: previous, ArrowDown: previous, ArrowRight: next, ArrowUp: next }[
          event.key
        ];
        if (to === undefined) return;
        event.preventDefault();
        go(to);
      }}
    />
  );
}

interface DialogProps {
  title: string;
  children: ComponentChildren;
  onClose(): void;
}

/** It is open for as long as it is rendered. */
export function Dialog({ title, children, onClose }: DialogProps) {
  const dialog = useRef<HTMLDialogElement>(null);
  useLayoutEffect(() => dialog.current?.showModal(), []);
  return (
    <dialog ref={dialog} aria-label={title} onClose={onClose}>
      {children}
    </dialog>
  );
}

/** A name that wraps, best after a slash, and so is never cut short. */
export function LongName({ text }: { text: string }) {
  return <bdi>{text.split(/(?<=\/)/).map((part, at) => [at > 0 && <wbr />, part])}</bdi>;
}
