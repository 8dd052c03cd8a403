import type { RunInfo } from "../api";

const STATES: Record<string, string> = {
  true: ", with uncommitted changes",
  false: ", clean",
  null: "; git took too long to say whether files had changed",
};

type Fact = [name: string, value: string];

export const Facts = ({ facts }: { facts: Fact[] }) => (
  <dl>
    {facts.map(([name, value]) => (
      <div key={name}>
        <dt>{name}</dt>
        <dd>{value}</dd>
      </div>
    ))}
  </dl>
);

function Section({ title, facts }: { title: string; facts: Fact[] }) {
  return (
    <section aria-label={title}>
      <h2>{title}</h2>
      {facts.length === 0 && <p class="quiet">None. Pass one with mc.run(config=...).</p>}
      <Facts facts={facts} />
    </section>
  );
}

export function Details({ info }: { info: RunInfo }) {
  const environment: Fact[] = [
    ["command", info.command.join(" ")],
    ["commit", info.git ? info.git.commit + STATES[String(info.git.dirty)] : ""],
    ["host", info.host],
    ["devices", info.devices.join(", ")],
    ...Object.entries(info.versions),
  ];
  return (
    <div class="details">
      <Section title="Config" facts={info.settings} />
      <Section title="Environment" facts={environment.filter(([, value]) => value)} />
    </div>
  );
}
