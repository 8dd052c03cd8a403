import type { TargetedEvent } from "preact";
import { useState } from "preact/hooks";

interface Props {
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
export function NumberField(props: Props) {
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
