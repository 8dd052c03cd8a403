import { adjust, linkTo, useAddress } from "../address";
import type { Finding, Report, RunInfo, RunState, Scope } from "../api";
import { useEdits, useQuery } from "../data/hooks";
import * as format from "../format";
import { useSaving } from "../parts/actions";
import { evidenceOf } from "./views";

const POLL_MS = { examining: 300, running: 1500 };

const keyOf = ({ kind, series, leaf }: Scope) => JSON.stringify([kind, series, leaf]);
const nameOf = ({ kind, series, leaf }: Scope) =>
  [kind, leaf && `of ${leaf}`, series && `in ${series}`].filter(Boolean).join(" ");

export function Health({ state, info }: { state: RunState; info: RunInfo }) {
  const warmup = useAddress().whole("warmup");
  const edits = useEdits();
  const [save, failure] = useSaving();
  const running = state.status === "running";
  const { described, muted_findings: muted } = info;
  // The feed tells of a mute before the next report does.
  const mutes = new Set(muted.map(keyOf));
  const isFinal = (report: Report) => report.complete && report.muted.length === mutes.size;
  const { data: report, stale } = useQuery(
    "health",
    { run: state.id, warmup },
    (report) => (isFinal(report) ? (running ? POLL_MS.running : undefined) : POLL_MS.examining),
    JSON.stringify([state.status, running || state.rows, described, muted]),
  );
  const findings = report?.findings.filter(({ scope }) => !mutes.has(keyOf(scope))) ?? [];
  const colour = findings.some(({ severity }) => severity === "problem") ? "problems" : "warnings";
  const done = !!report && isFinal(report) && !stale;
  const switchOf = (scope: Scope, on: boolean) =>
    edits && (
      <button
        type="button"
        class="switch"
        aria-label={`${on ? "Mute" : "Unmute"} ${nameOf(scope)}`}
        title={on ? "Leave this out of the run's health" : undefined}
        onClick={() => save(edits.mute(state.id, { ...scope, muted: on }))}
      >
        {on ? "mute" : "unmute"}
      </button>
    );

  return (
    <section
      class={`health ${findings.length ? colour : done ? report.verdict : ""}`}
      aria-label="Health"
      aria-busy={!done}
    >
      {findings.length > 0 && (
        <ul>
          {findings.map((finding) => (
            <li key={finding.text}>
              <Problem finding={finding} />
              {switchOf(finding.scope, true)}
            </li>
          ))}
        </ul>
      )}
      {done ? (
        <Verdict {...{ report, running }} />
      ) : (
        <p class="quiet">Checking the run's health…</p>
      )}
      {warmup !== undefined && (
        <p class="quiet">
          This address cuts the warm-up at step {format.count(warmup)}; the list does not know of
          it.{" "}
          <button type="button" class="switch" onClick={() => adjust({ warmup: null })}>
            forget the cut
          </button>
        </p>
      )}
      {muted.length > 0 && (
        <p class="quiet muted">
          Muted:{" "}
          {muted.map((scope) => (
            <span key={keyOf(scope)}>
              <bdi>{nameOf(scope)}</bdi> {switchOf(scope, false)}
            </span>
          ))}
        </p>
      )}
      {failure}
    </section>
  );
}

function Problem({ finding }: { finding: Finding }) {
  const address = useAddress();
  const { kind, text, links, consequences } = finding;
  // A finding that quotes its line of code ends with it.
  const cut = finding.file !== null && text.includes("\n") ? text.indexOf("\n") : text.length;
  return (
    <>
      <a class={`finding ${finding.severity}`} {...linkTo(evidenceOf(address, finding))}>
        {finding.title}
      </a>
      <span>
        {text.slice(0, cut)}{" "}
        {cut < text.length && <code class="source">{text.slice(cut + 1)}</code>}
        <span class="quiet">{finding.advice}</span>
        {consequences.map((each) => (
          <span key={each.text} class="consequence">
            <span class="quiet">It led to</span>{" "}
            <a {...linkTo(evidenceOf(address, each))}>{each.title}</a>: {each.text}
          </span>
        ))}
        {links.length > 0 && (
          <span class="links">
            <span class="quiet">It shows in</span>
            {links.map(({ title, evidence }) => (
              <a
                key={evidence.folder}
                {...linkTo(evidenceOf(address, { kind, shown_in: "leaf", evidence }))}
              >
                <bdi>{title}</bdi>
              </a>
            ))}
          </span>
        )}
      </span>
    </>
  );
}

function Verdict({ report, running }: { report: Report; running: boolean }) {
  const { verdict, judged, unjudged, outlooks, notes, muted } = report;
  const found = verdict === "problems" || verdict === "warnings";
  const asides = [
    found && unjudged.join(" "),
    verdict === "warnings" && report.well.join(" "),
    verdict === "ok" && `Judged: ${judged.join("; ")}.`,
    verdict === "not_judged" && judged.length > 0 && `Checked only: ${judged.join("; ")}.`,
    ...notes,
  ].filter(Boolean);
  return (
    <>
      {(!found || asides.length > 0) && (
        <p>
          {verdict === "ok" && (
            <span class="well">
              No {muted.length > 0 && "other "}problems found{running && " so far"}.{" "}
              {report.well.map((sentence) => `${sentence} `)}
            </span>
          )}
          {verdict === "not_judged" && (
            <>
              <strong>Not judged{running && " yet"}.</strong> {unjudged.join(" ")}{" "}
            </>
          )}
          <span class="quiet">{asides.join(" ")}</span>
        </p>
      )}
      {outlooks.map(({ series, on_course, text }) => (
        <p key={series} class={on_course === false ? "outlook warn" : "outlook"}>
          {text}
        </p>
      ))}
    </>
  );
}
