import json
import shutil
import time

import numpy as np
import pytest

from monitor_core.protocol.records import PRUNED, STOPPED_ON_REQUEST, Ending

from harness import runs, wire
from harness.hooks import Hook
from harness.processes import Server, until

QUICK_TO_LOSE = "from monitor_core.protocol import limits; limits.DISCONNECTED_SECONDS = 0.2\n"


def nan(step=1, fit=0):
    return runs.rows([step - 1, step], np.array([1, np.nan]), fit=fit)


def await_silence(server):
    """Until the server has said all that it will of its runs."""
    until(lambda: json.loads((server.store / ".notes/awaited").read_text()) == {})


@pytest.fixture(scope="module")
def hook():
    with Hook() as hook:
        yield hook


@pytest.fixture(scope="module")
def telling(hook, tmp_path_factory):
    prelude = QUICK_TO_LOSE + (
        "from monitor_server.notices import notifier; notifier._LASTING_SECONDS = 2"
    )
    flags = "--notify", hook.url, "--public-url", "https://example.org/monitor/"
    server = Server(tmp_path_factory.mktemp("telling"), *flags, prelude=prelude).start()
    yield server
    server.kill()
    assert "Traceback" not in server.process.stderr


def test_a_finding_and_an_ending_are_told_with_a_link_and_the_user_s_text_as_text(telling, hook):
    with runs.writer(telling, name="<!channel>\n\x1b[2J@here é") as writer:
        writer.commit(1, nan())
        found = hook.expect(writer.id, "non_finite")
        writer.commit(2, ending=Ending(status="failed", error="Traceback\nKeyError: 'lr'\n"))
    await_silence(telling)

    assert found["url"] == f"https://example.org/monitor/runs/{writer.id}"
    assert found["text"].startswith('Run "<\u200b!channel>  [2J@\u200bhere é": ')
    assert "NaN" in found["text"]
    assert found["text"].endswith(f"\n{found['url']}")
    assert hook.kinds(writer.id) == ["non_finite", "failed"]
    assert "has failed: KeyError: 'lr'. Findings: " in hook.expect(writer.id, "failed")["text"]


def test_a_resumed_run_s_finding_is_told_again_only_if_it_arose_again(telling, hook):
    run_id = runs.store(telling, nan(5))
    await_silence(telling)
    runs.store(telling, runs.rows([9], np.ones(1)), run=run_id, resumed=True)
    hook.expect(run_id, "finished", 2)
    runs.store(telling, nan(3), run=run_id, resumed=True)
    hook.expect(run_id, "finished", 3)

    assert hook.kinds(run_id) == ["non_finite", "finished", "finished", "non_finite", "finished"]


def test_what_the_user_has_muted_stopped_or_synced_long_after_is_not_told(telling, hook):
    with runs.writer(telling) as asked:
        asked.commit(1, nan())
        hook.expect(asked.id, "non_finite")
        scope = runs.findings(telling, asked.id)["non_finite"]["scope"]
        telling.http.post(f"/api/runs/{asked.id}/mute", json=scope).raise_for_status()
        asked.commit(2, nan(fit=1), ending=STOPPED_ON_REQUEST)
    with runs.writer(telling) as pruned:
        pruned.commit(1, ending=PRUNED, time=time.time())
    with runs.writer(telling, live=False) as old:
        old.commit(1, nan(), ending=wire.FINISHED, time=time.time() - 7200)
    with runs.writer(telling, live=False) as fresh:
        killed = Ending(status="stopped", error="Terminated by SIGTERM")
        fresh.commit(1, ending=killed, time=time.time())
    hook.expect(fresh.id, "stopped")
    await_silence(telling)

    assert [hook.kinds(run.id) for run in (asked, old, fresh)] == [["non_finite"], [], ["stopped"]]
    assert hook.kinds(pruned.id) == []


def test_a_run_that_flaps_is_told_of_again_only_when_it_stays_lost(telling, hook):
    hello = wire.hello()
    for number in range(1, 4):
        with wire.Wire(telling, hello) as writer:
            writer.commit(number, time=time.time())
        telling.await_run(hello.run, status="lost")
        hook.expect(hello.run, "lost")
    await_silence(telling)

    assert hook.kinds(hello.run) == ["lost", "lost"]


def test_notices_wait_for_their_recipient_across_a_restart_and_old_runs_are_left_out(
    new_server, server
):
    old = runs.store(server, nan())
    with Hook() as down, Hook() as up:
        down.status = 302
        secret = f"http://me:s3cret@{down.address}/s3cret"
        telling = new_server("--notify", secret, "--notify", up.url)
        telling.store.mkdir()
        shutil.copytree(server.store / old, telling.store / old)
        hello = wire.hello()
        with wire.Wire(telling.start(), hello) as writer:
            runs.health(telling, old)
            writer.commit(1, nan())
            up.expect(hello.run, "non_finite")
            until(lambda: len(down.refused) >= 2)
            telling.stop()
        log, down.status = telling.process.stderr, 200
        with wire.Wire(telling.start(), hello) as writer:
            writer.commit(2, ending=wire.FINISHED)
        down.expect(hello.run, "finished")
        up.expect(hello.run, "finished")

    for hook in (up, down):
        assert [body["kind"] for body in hook.taken] == ["non_finite", "finished"]
    assert (down.taken[0]["id"], down.taken[0]["login"]) == (
        up.taken[0]["id"],
        "Basic bWU6czNjcmV0",
    )
    assert log.count("http address 1 did not take a notice (it answered HTTP 302)") == 1
    assert "s3cret" not in log + (telling.store / f".notes/runs/{hello.run}/notices").read_text()


@pytest.mark.thorough
def test_an_ending_that_a_killed_server_had_stored_is_told_by_the_next(new_server):
    with Hook() as hook:
        hook.status = 500
        telling = new_server("--notify", hook.url).start()
        with runs.writer(telling) as writer:
            until((telling.store / ".notes/awaited").exists)
            writer.commit(1, nan(), ending=wire.FINISHED)
            telling.kill()
        hook.status = 200
        telling.start()
        hook.expect(writer.id, "finished")

    assert hook.kinds(writer.id) == ["non_finite", "finished"]
