import { linkTo, useAddress } from "../address";
import { type Report, type RunState, runRoute, withQuery } from "../api";
import { useFetched } from "../fetched";
import { evidenceOf } from "./views";

const AGAIN_MS = { examining: 300, running: 1500 };

export function Health({ state }: { state: RunState }) {
  const address = useAddress();
  const running = state.status === "running";
  const { data: report, stale } = useFetched<Report>(
    withQuery(runRoute(state.id, "/health"), { warmup: address.whole("warmup") }),
    ({ complete }) => (complete ? (running ? AGAIN_MS.running : undefined) : AGAIN_MS.examining),
    running || state.rows,
  );
  const { findings = [], notes = [], complete = false } = report ?? {};
  const done = complete && !stale;
  return (
    <section
      class={findings.length ? "health ill" : "health"}
      aria-label="Health"
      aria-busy={!done}
    >
      {findings.length > 0 && (
        <ul>
          {findings.map((finding) => (
            <li key={finding.text}>
              <a class="finding" {...linkTo(evidenceOf(address, finding))}>
                {finding.title}
              </a>
              <span>
                {finding.text} <span class="quiet">{finding.advice}</span>
              </span>
            </li>
          ))}
        </ul>
      )}
      {(!findings.length || !done || notes.length > 0) && (
        <p class="quiet">
          {!done && "Checking the run's health… "}
          {done && !findings.length && (
            <span class="well">No problems found{running && " so far"}. </span>
          )}
          {notes.join(" ")}
        </p>
      )}
    </section>
  );
}
