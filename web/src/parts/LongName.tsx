/** A name that wraps, best after a slash, and so is never cut short. */
export function LongName({ text }: { text: string }) {
  return <bdi>{text.split(/(?<=\/)/).map((part, at) => [at > 0 && <wbr />, part])}</bdi>;
}
