"""Runs the programs of programs.py with one tree's client."""

import re

from harness.processes import until


def start(tree, folder, names, url, spool, module="programs"):
    code = f"from releases import {module}\n{module}.main()\n"
    return tree.process(folder / f"{names[0]}.py", code, *names, url=url, spool=spool)


def ids(process):
    """Waits for its end, and returns the id of each program's run."""
    return dict(re.findall(r"^recorded (\S+) (\S+)$", process.finish().stdout, re.MULTILINE))


def ask_to_stop(process, server):
    run_id = process.expect(r"listening in (\S+)\n")[1]
    server.await_run(run_id, stoppable=True)
    assert server.http.post(f"/api/runs/{run_id}/stop").status_code == 202


def health(server, run_id):
    """The report, once it is complete."""
    ask = lambda: server.http.get(f"/api/runs/{run_id}/health").raise_for_status().json()
    return until(lambda: (report := ask())["complete"] and report)
