import type { ComponentChildren } from "preact";
import { countChains } from "../chains";
import { ChainBands } from "./BandChart";
import { LineChart } from "./LineChart";
import { Panel, useSwitch } from "./Panel";
import { useTimeline } from "./timeline";
import type { LineTopic } from "./traces";

interface Props {
  /** Names it in the address. */
  id: string;
  name: string;
  topics: LineTopic[];
  heading?: ComponentChildren;
  tools?: ComponentChildren;
  size?: "wide" | "large";
  marked?: boolean;
  /** Whether its lines are of different runs. */
  compared?: boolean;
  mark?: number;
  onStep?(step: number): void;
}

const hasChains = ({ feed, subject }: LineTopic) =>
  (subject.measure ?? "element") === "element" &&
  feed.view.state?.series.some(
    ({ folder, chains }) => folder === subject.folder && countChains(chains) > 1,
  );

export function TracePanel({
  id,
  name,
  topics,
  heading,
  tools,
  size,
  marked,
  compared,
  mark,
  onStep,
}: Props) {
  const [log, logButton] = useSwitch("log", id, "Logarithmic scale");
  const chart = { id, label: name, wide: !!size, topics, log, compared };
  const banded = useTimeline().banded && topics.some(hasChains);
  return (
    <Panel {...{ name, heading, size, marked }} tools={[logButton, tools]}>
      {banded ? <ChainBands {...chart} /> : <LineChart {...{ ...chart, mark, onStep }} />}
    </Panel>
  );
}
