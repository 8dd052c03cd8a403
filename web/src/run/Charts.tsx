import { useMemo } from "preact/hooks";
import { useAddress } from "../address";
import { CHAINS_AT_ONCE } from "../chains";
import type { Run, Section, SeriesView } from "../data/run";
import { EVIDENCE } from "../evidence";
import * as format from "../format";
import { type Entry, matching, sizeOf } from "../leaves";
import { useSwitch } from "../panels/Panel";
import { type Magnitudes, SharedRange } from "../panels/tensors";
import { useTimeline } from "../panels/timeline";
import { ShowMore } from "../parts/controls";
import { Store } from "../store";
import { LeafCard } from "./leafPanels";
import { overviewIn } from "./leafViews";
import { alone, type Chart, shortener } from "./overview";

const SERIES_AT_FIRST = 36;
const LEAVES_AT_FIRST = 24;

const spanOf = (panels: number) => `series span-${Math.min(panels, 3)}`;
const keyOf = ({ members }: Chart) => members[0]?.[1].id;
const has = ({ members }: Chart, test: (entry: Entry) => boolean) =>
  members.some(([, entry]) => test(entry));

export function Charts({ run }: { run: Run }) {
  const address = useAddress();
  const query = address.text("q") ?? "";
  const pins = address.list("pin");
  const marked = address.text("mark") === "series" ? address.text("series") : undefined;
  const samplers = run.sections.flatMap(({ folder }) => (run.series(folder).role ? folder : []));
  const all = useMemo(() => overviewIn(run), [run.sections, samplers.join(), run.aim]);
  const pinned = useMemo(
    () =>
      pins.flatMap((id) => {
        const entry = run.entries.find((entry) => entry.id === id);
        const shared = all.scalars.find((chart) => keyOf(chart) === id);
        return shared ?? (entry ? alone(entry, entry.fullName) : []);
      }),
    [all, pins.join(" ")],
  );
  const { scalars, media, sections } = useMemo(() => {
    const found = new Set(matching(run.entries, query));
    return {
      scalars: all.scalars.filter((chart) => has(chart, (entry) => found.has(entry))),
      media: [...found].filter(({ media }) => media),
      sections: all.sections
        .filter(({ entries }) => !entries.length || entries.some(({ media }) => !media))
        .map((section) => ({
          ...section,
          entries: section.entries.filter((e) => found.has(e) && !e.media),
        }))
        .filter(({ entries }) => entries.length || !query),
    };
  }, [all, query]);
  const markedAt = sections.findIndex(({ folder }) => folder === marked);

  return (
    <div class="all-series">
      {pinned.length > 0 && (
        <section class={spanOf(3)} aria-label="Pinned">
          <header>
            <h2>Pinned</h2>
          </header>
          {pinned.map((chart) => (
            <LeafCard key={keyOf(chart)} {...{ run, chart }} />
          ))}
        </section>
      )}
      {scalars.length > 0 && (
        <Scalars run={run} charts={scalars} marked={markedAt < 0 ? marked : undefined} />
      )}
      {media.length > 0 && (
        <section class="series span-3" aria-label="Media">
          <header>
            <h2>Media</h2>
          </header>
          <ShowMore items={media} first={LEAVES_AT_FIRST} noun="media">
            {(entry) => <LeafCard key={entry.id} run={run} chart={alone(entry, entry.fullName)} />}
          </ShowMore>
        </section>
      )}
      <ShowMore items={sections} first={SERIES_AT_FIRST} least={markedAt + 1} noun="series">
        {(section) => (
          <SectionView
            key={section.folder}
            {...{ run, section }}
            marked={section.folder === marked}
          />
        )}
      </ShowMore>
      {!sections.length && !scalars.length && !media.length && (
        <p class="blank">No leaf has all those words in its name.</p>
      )}
    </div>
  );
}

const chainsText = ({ count, chains }: SeriesView, banded = false) =>
  format.plural(count, "chain") +
  (count > CHAINS_AT_ONCE && !banded ? `, showing ${chains[0]} to ${chains.at(-1)}` : "");

function Scalars({ run, charts, marked }: { run: Run; charts: Chart[]; marked?: string }) {
  const short = useMemo(() => shortener(charts.map(({ name }) => name)), [charts]);
  // As in a series' own section, a chart is called by its leaf's path, unless another has it too.
  const briefly = useMemo(() => {
    const brief = ({ name, members: [first, other] }: Chart) =>
      (!other && first?.[1].title) || name;
    const uses = new Map<string, number>();
    for (const name of charts.map(brief)) uses.set(name, (uses.get(name) ?? 0) + 1);
    return (chart: Chart) => (uses.get(brief(chart)) === 1 ? brief(chart) : chart.name);
  }, [charts]);
  const markedAt = charts.findIndex((chart) => has(chart, ({ folder }) => folder === marked));
  const { banded } = useTimeline();
  const folders = new Set(charts.flatMap(({ members }) => members.map(([, e]) => e.folder)));
  const most = [...folders].map(run.series).reduce((a, b) => (b.count > a.count ? b : a));
  return (
    <section class="scalars" aria-label="Scalars">
      <header>
        <h2>Scalars</h2>
        {most.count > 1 && <span class="quiet">{chainsText(most, banded)}</span>}
      </header>
      <div class="packed">
        <ShowMore items={charts} first={LEAVES_AT_FIRST} least={markedAt + 1} noun="scalars">
          {(chart) => (
            <LeafCard
              key={keyOf(chart)}
              run={run}
              chart={{ ...chart, name: briefly(chart) }}
              title={short(chart.name)}
              wide={charts.length === 1}
              marked={chart === charts[markedAt]}
            />
          )}
        </ShowMore>
      </div>
    </section>
  );
}

function SectionView({ run, section, marked }: { run: Run; section: Section; marked: boolean }) {
  const { folder, name, entries } = section;
  const series = run.series(folder);
  const short = useMemo(() => shortener(entries.map(({ title }) => title)), [entries]);
  const [shared, button] = useSwitch(
    "range",
    folder,
    "One range for the heatmaps with negative values",
    "same range",
  );
  const magnitudes = useMemo((): Magnitudes => new Store({}), [entries]);
  const heatmaps = entries.filter((entry) => sizeOf(entry) > 1 && !entry.bounds).length;
  return (
    <section class={spanOf(entries.length)} aria-label={name}>
      <header class={marked ? EVIDENCE : undefined}>
        <h2>
          <bdi>{name}</bdi>
        </h2>
        <span class="quiet">
          {format.plural(series.rows, "row")}
          {series.isCut && " in all attempts"}
          {series.count > 1 && ` · ${chainsText(series)}`}
        </span>
        {heatmaps > 1 && button}
      </header>
      {!entries.length && (
        <p class="quiet">This pytree has no leaves, so only its steps are recorded.</p>
      )}
      <SharedRange.Provider value={shared ? magnitudes : undefined}>
        <ShowMore id={`leaves:${folder}`} items={entries} first={LEAVES_AT_FIRST} noun="leaves">
          {(entry) => (
            <LeafCard key={entry.id} run={run} chart={alone(entry)} title={short(entry.title)} />
          )}
        </ShowMore>
      </SharedRange.Provider>
    </section>
  );
}
