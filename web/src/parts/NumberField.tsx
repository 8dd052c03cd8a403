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
  onValue(value: number | undefined): void;
}

/** Takes effect on Enter or on leaving it; a live page never overwrites what is being typed. */
export function NumberField({ label, text = label, value, fractions, onValue, ...limits }: Props) {
  const [typed, setTyped] = useState<string>();
  return (
    <label class="field">
      {text}
      <input
        type="number"
        aria-label={label}
        step={fractions ? "any" : 1}
        {...limits}
        value={typed ?? value ?? ""}
        onInput={({ currentTarget }) => setTyped(currentTarget.value)}
        onBlur={() => setTyped(undefined)}
        onChange={({ currentTarget: input }) => {
          if (!input.reportValidity()) return;
          onValue(input.value ? input.valueAsNumber : undefined);
          setTyped(undefined);
        }}
      />
    </label>
  );
}
