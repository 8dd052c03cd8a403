interface Props {
  label: string;
  /** The words before it, if not its label. */
  text?: string;
  value: string | number;
  options: (readonly [value: string | number, text: string])[];
  onValue(value: string): void;
}

export function Choice({ label, text = label, value, options, onValue }: Props) {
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
