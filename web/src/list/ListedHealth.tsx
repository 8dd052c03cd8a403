import { Address } from "../address";
import { type Report, runPage } from "../api";
import { evidenceOf } from "../run/views";

const FINDINGS_SHOWN = 3;

/** A run's health, in one line of the list. */
export function ListedHealth({ id, report }: { id: string; report?: Report }) {
  if (!report || !(report.complete || report.findings.length)) {
    return <span class="quiet">checking…</span>;
  }
  const { verdict, findings, judged, unjudged, outlooks, muted } = report;
  const outlook = outlooks.find(({ on_course }) => on_course === false) ?? outlooks[0];
  const course = outlook && outlook.on_course !== null ? outlook : undefined;
  const reason = verdict === "ok" ? `judged: ${judged.join("; ")}` : unjudged.join(" ");
  return (
    <>
      {findings.slice(0, FINDINGS_SHOWN).map((finding) => (
        <a
          key={finding.text}
          class="finding"
          title={finding.text}
          href={runPage(id) + evidenceOf(new Address(), finding).fragment}
        >
          {finding.title}
        </a>
      ))}
      {findings.length > FINDINGS_SHOWN && (
        <span class="quiet">+{findings.length - FINDINGS_SHOWN}</span>
      )}
      {verdict === "ok" && <span class="well">ok</span>}
      {verdict === "not_judged" && <span>not judged</span>}
      {muted.length > 0 && <span class="quiet aside">{muted.length} muted</span>}
      {course && verdict !== "problems" && (
        <span class={course.on_course ? "quiet aside" : "warn aside"} title={course.text}>
          {course.on_course ? "on course" : "not on course"}
        </span>
      )}
      {verdict !== "problems" && (
        <span class="quiet aside reason" title={reason}>
          {reason}
        </span>
      )}
    </>
  );
}
