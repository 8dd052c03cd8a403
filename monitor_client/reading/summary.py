"""A closed run in a notebook: HTML with its pictures inside, which needs no script or server."""

import base64
import math
from collections.abc import Iterable, Iterator
from datetime import timedelta
from html import escape

import numpy as np
from pydantic import JsonValue

from monitor_client.reading import health, listing, sources
from monitor_client.reading.scalars import Scalar, Scalars
from monitor_core.analysis import tally
from monitor_core.analysis.values import number_of, settings_of, text_of
from monitor_core.health.convergence import show_r_hat
from monitor_core.health.findings import Report
from monitor_core.settings import Server
from monitor_core.store.files import Place
from monitor_core.store.reader import RunReader

_SCALARS = 12
_SETTINGS = 40
_CHARS = 200
_WIDTH, _HEIGHT = 240, 36
_VERDICTS = {
    "ok": ("No problems found.", "#2a9150"),
    "warnings": ("Warnings.", "#b07800"),
    "problems": ("Problems.", "#dd4433"),
    "not_judged": ("Not judged.", "inherit"),
}


def as_html(server: Server, store: str | None, run_id: str, config: JsonValue) -> str:
    """``config`` is shown if the run cannot be read, as when its rows still wait in the spool."""
    try:
        if store:
            return _of_stored(sources.locate(folder := f"{store}/{run_id}"), folder)
        return _of_stored(sources.Served(server, run_id), server.url_of(run_id))
    except (OSError, ValueError) as error:
        why = f"<p>Its rows cannot be read just now: {escape(str(error))}</p>"
        return _framed(_heading(run_id, "closed", server.url_of(run_id)), why, _settings(config))


def _of_stored(place: Place, address: str) -> str:
    run = RunReader(place)
    record, leaves = run.record, list(tally.scalars(run.current))
    results = listing.compute_results(place) if record.results is None else record.results
    draws = {name for name, series, _ in leaves if series.role == "draws"}
    means = {name: number_of(results[name][0]) for name in draws & results.keys()}
    rows = (_scalar_cells(x, means.get(x.name)) for x in Scalars().read(leaves[:_SCALARS]))
    seconds = round(min(max(record.updated - record.started, 0), 1e9))
    facts = f"{record.status} · {timedelta(seconds=seconds)} · {run.frozen.row_count:,} rows"
    return _framed(
        _heading(record.name, facts, address),
        f"<pre>{escape(record.error)}</pre>" if record.error else "",
        *_health(health.examined(place)[0]),
        _table(rows, len(leaves) - _SCALARS),
        _settings(record.config),
    )


def _framed(*parts: str) -> str:
    """The classes keep a notebook from reading dollar signs as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _heading(name: str, facts: str, address: str) -> str:
    where = escape(address)
    link = f'<a href="{where}">{where}</a>' if address.startswith("http") else where
    return f"<p><b>{escape(name)}</b> · {facts} · {link}</p>"


def _health(report: Report) -> Iterator[str]:
    verdict, colour = _VERDICTS[report.verdict]
    why = health.why_not(report) if report.verdict == "not_judged" else ""
    yield f'<p><b style="color: {colour}">{verdict}</b> {escape(why)}</p>'
    items = (f"<li>{escape(each.text)} {escape(each.advice)}</li>" for each in report.findings)
    yield f"<ul>{''.join(items)}</ul>" if report.findings else ""
    for each in report.diagnostics:
        facts = [f"{each.series}: {each.chains:,} × {each.draws:,} draws"]
        if worst := each.r_hat:
            facts.append(f"highest R-hat {show_r_hat(worst.value)} ({worst.name})")
        if worst := each.ess_bulk:
            facts.append(f"lowest bulk ESS {math.floor(worst.value):,} ({worst.name})")
        yield f"<p>{escape(' · '.join(facts))}</p>"


def _table(rows: Iterable[Iterable[str]], left_out: int) -> str:
    cells = ("".join(f'<td style="text-align: left">{cell}</td>' for cell in row) for row in rows)
    body = "".join(f"<tr>{row}</tr>" for row in cells)
    return body and f"<table>{body}</table>" + f"<p>and {left_out:,} more</p>" * (left_out > 0)


def _settings(config: JsonValue) -> str:
    every = list(settings_of(config).items()) if config else []
    rows = ([_short(name), _short(text_of(value))] for name, value in every[:_SETTINGS])
    return _table(rows, len(every) - _SETTINGS)


def _short(text: str) -> str:
    return escape(text if len(text) <= _CHARS else f"{text[:_CHARS]}…")


def _scalar_cells(scalar: Scalar, mean: float | None) -> list[str]:
    """A sampler's last draw says little, so it shows the ``mean`` of them all."""
    if mean is not None:
        return [_short(scalar.name), _curve(scalar), f"mean {mean:.4g}"]
    last = f"{scalar.last:,}" if isinstance(scalar.last, int) else f"{scalar.last:.4g}"
    of_chains = f", the mean of {scalar.chains:,} chains" * (scalar.chains > 1)
    return [_short(scalar.name), _curve(scalar), f"{last} at step {scalar.step:,}{of_chains}"]


def _curve(scalar: Scalar) -> str:
    """As an image, since a notebook that is not trusted loses its inline SVG."""
    means = scalar.means(_WIDTH // 2) / 2  # halves, whose difference cannot overflow
    if len(places := np.flatnonzero(np.isfinite(means))) < 2:
        return ""
    low, high = means[places].min(), means[places].max()
    flat = np.isclose(low, high, rtol=1e-12, atol=0)
    heights = np.full(len(means), 0.5) if flat else (means - low) / (high - low)
    path = "".join(
        f"{'L' if at - 1 in places else 'M'}{_WIDTH * at / (len(means) - 1):.1f} "
        f"{_HEIGHT - 2 - (_HEIGHT - 4) * heights[at]:.1f}"
        for at in places
    )
    picture = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}">'
        f'<path d="{path}" fill="none" stroke="#2b8ad0" stroke-width="1.5"/></svg>'
    )
    data = base64.b64encode(picture.encode()).decode()
    about = f"from {2 * low:.4g} to {2 * high:.4g}"
    return f'<img src="data:image/svg+xml;base64,{data}" alt="{about}" title="{about}">'
