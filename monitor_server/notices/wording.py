"""Puts findings and endings into words, for a chat or a mailbox."""

import re

from pydantic import BaseModel, Field

from monitor_core.health.findings import Report
from monitor_core.names import one_line
from monitor_core.protocol.controls import Alert
from monitor_server.runs.summaries import RunInfo, RunSummary

_QUOTED_CHARS = 500
_MARKUP = re.compile(r"<(?=[!@#]|\w+:)|@(?=(?:everyone|here|channel|all)\b)|\](?=\()")
"""Where a chat would make a mention or a disguised link of a user's text."""


class Notice(BaseModel):
    """The body of a webhook's POST."""

    text: str = Field(description="Its last line is the run's link, since a chat shows only this.")
    kind: str = Field(description="That of the finding, or the run's status.")
    run: str
    url: str
    id: str = Field(description="The same if it is sent again, after an answer was lost.")


def of_finding(run: RunSummary, alert: Alert) -> str:
    return f'Run "{_quoted(run.name)}": {_quoted(alert.text)} {_quoted(alert.advice)}'.strip()


def of_ending(run: RunSummary, info: RunInfo, report: Report) -> str:
    begun = f'Run "{_quoted(run.name)}"'
    if run.status == "lost":
        silent = "Its process was killed, or cannot reach the server."
        cause = f"The server cannot write it: {run.trouble}." if run.trouble else silent
        return f"{begun} is lost. {_quoted(cause)}"
    said = (info.stop_reason or info.error or "").strip().rpartition("\n")[2]
    ending = f"{begun} has {run.status}" + (f": {_quoted(said).rstrip('.')}." if said else ".")
    if titles := dict.fromkeys(finding.title for finding in report.findings):
        return f"{ending} Findings: {_quoted(', '.join(titles))}."
    return f"{ending} No problems found." if report.verdict == "ok" else ending


def _quoted(text: str) -> str:
    text = text if len(text) <= _QUOTED_CHARS else f"{text[:_QUOTED_CHARS]}…"
    return _MARKUP.sub("\\g<0>\N{ZERO WIDTH SPACE}", one_line(text))
