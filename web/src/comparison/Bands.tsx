import { type Changes, useAddress } from "../address";
import type { Contrast, GroupCurves } from "../api";
import { useFetched } from "../fetched";
import * as format from "../format";
import { matching } from "../leaves";
import { figure } from "../list/cells";
import { asking } from "../list/choice";
import { BandChart } from "../panels/BandChart";
import { Panel, useSwitch } from "../panels/Panel";
import { useTimeline } from "../panels/timeline";
import { Search, Toolbar } from "../parts/Toolbar";
import { Cards } from "./Cards";
import { ranked } from "./colours";

const LIVE_MS = 2000;
const NO_CELLS: never[] = [];

interface Props {
  contrast: Contrast;
  /** Which runs, for the server. */
  choice: Changes;
}

/** Any number of runs or groups, on a chart for each scalar. */
export function Bands({ contrast, choice }: Props) {
  const results = contrast.results.map((fullName) => ({ fullName }));
  return (
    <>
      <div class="toolbar">
        <Search label="Search leaves" />
        <Toolbar chains={[]} />
      </div>
      <Cards crowded items={matching(results, useAddress().text("q") ?? "")}>
        {({ fullName }) => <Card key={fullName} result={fullName} {...{ contrast, choice }} />}
      </Cards>
    </>
  );
}

function Card(props: Props & { result: string }) {
  const [log, logButton] = useSwitch("log", props.result, "Logarithmic scale");
  return (
    <Panel name={props.result} tools={logButton}>
      <Curves {...props} log={log} />
    </Panel>
  );
}

function Curves({ contrast, choice, result, log }: Props & { result: string; log: boolean }) {
  const { axis, window, smoothing } = useTimeline();
  const { groups, rows } = contrast;
  const [start, end] = window ?? [];
  const live = groups.some(({ statuses }) => statuses.running);
  const { data, error, stale } = useFetched<GroupCurves>(
    asking("api/comparison/curves", { ...choice, result, axis, start, end, smoothing }),
    () => (live ? LIVE_MS : undefined),
    live || `${rows} ${groups.map(({ key }) => key)}`,
  );
  const bands = ranked(contrast).map(({ key, label, colour }) => {
    const last = data?.last[key]?.mean;
    const cells = data?.cells[key] ?? NO_CELLS;
    return { key, name: label, colour, cells, last: last && figure(last) };
  });
  const left = [
    !!data?.lacking && ` · ${format.plural(data.lacking, "run")} without it`,
    !!data?.unreadable && ` · ${format.plural(data.unreadable, "run")} cannot be read`,
    data?.thinned && " · evenly spaced steps only",
  ];
  return (
    <BandChart
      {...{ bands, log }}
      id={result}
      label={result}
      member="run"
      compared
      busy={stale}
      problem={stale ? error?.message : undefined}
      remark={left.filter(Boolean).join("")}
    />
  );
}
