import type { ProcessState } from "../api";
import * as format from "../format";

const LAGGING_SECONDS = 2;

/** The processes of a run on several hosts. */
export function Processes({ processes, running }: { processes: ProcessState[]; running: boolean }) {
  return (
    // biome-ignore lint/a11y/noNoninteractiveTabindex: it scrolls
    <ul class="processes" aria-label="Processes" tabIndex={0}>
      {processes.map(({ index, host, rows, connected, lag }) => (
        <li key={index}>
          process {index}{" "}
          <span class="quiet">
            <bdi>{host}</bdi> · {format.plural(rows, "row")}
          </span>
          {lag >= LAGGING_SECONDS && <span class="warn"> · {format.duration(lag)} behind</span>}
          {running && !connected && <span class="bad"> · not connected</span>}
        </li>
      ))}
    </ul>
  );
}
