import asyncio
from contextlib import closing

import pytest

from monitor_core.store.root import Store
from monitor_server.notices import outbox as outbox_module
from monitor_server.notices import recipients
from monitor_server.notices.outbox import Event, Outbox
from monitor_server.notices.recipients import Recipient

from harness.hooks import Hook
from harness.processes import until


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path)) as store:
        yield store


def sent(store, events, servers=1):
    """By outboxes that all post all the events."""
    taken = []

    async def serve():
        outbox = Outbox(store, [Recipient("test", taken.append)], "http://here")
        for event in events:
            await outbox.post("run", [event])
        while not await outbox.emptied("run"):
            pass
        await outbox.close()

    async def main():
        await asyncio.gather(*(serve() for _ in range(servers)))

    asyncio.run(main())
    return [notice.text.removesuffix("\nhttp://here/runs/run") for notice in taken]


def test_servers_that_share_a_store_send_each_notice_once_between_them(store):
    store.shared = True

    assert sent(store, [Event(name, "ess", name) for name in "abc"], servers=3) == list("abc")


def test_a_flood_of_one_kind_ends_with_a_word_and_hides_no_other(store):
    events = [*(Event(str(fit), "ess", "few.") for fit in range(30)), Event("x", "stuck", "stuck")]

    assert sent(store, events)[8:] == [
        "few.",
        "few. More of this kind will be only on its page.",
        "stuck",
    ]


def test_a_store_that_cannot_be_written_keeps_nobody_from_being_told_once(store, tmp_path):
    (tmp_path / ".notes").write_text("in the way")

    assert sent(store, [Event("lost", "lost", "lost")] * 2) == ["lost"]


def test_a_notice_that_can_never_be_taken_is_sent_once_and_holds_up_no_other(store, caplog):
    async def main(hook):
        outbox = Outbox(store, recipients.parse([hook.url]), "http://here")
        await outbox.post("run", [Event(name, "ess", name) for name in "ab"])
        while not await outbox.emptied("run"):
            pass

    with Hook() as hook:
        hook.status = 400
        asyncio.run(main(hook))

    assert [body["text"][0] for body in hook.refused] == ["a", "b"]
    assert "refused a notice (it answered HTTP 400)" in caplog.text


def test_a_recipient_that_asks_for_a_pause_gets_it_from_all_runs(store, monkeypatch):
    monkeypatch.setattr(outbox_module, "_FIRST_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(outbox_module, "_LONGEST_RETRY_SECONDS", 0.05)

    async def main(hook):
        outbox = Outbox(store, recipients.parse([hook.url]), "http://here")
        await outbox.post("first", [Event("a", "ess", "a")])
        await asyncio.to_thread(until, lambda: b'"tries":1' in store.read_note("first", "notices"))
        hook.status = 200
        await outbox.post("second", [Event("b", "ess", "b")])
        while not (await outbox.emptied("first") and await outbox.emptied("second")):
            pass

    with Hook() as hook:
        hook.status, hook.retry_after = 429, "1"
        asyncio.run(main(hook))

    assert [body["at"] - hook.refused[0]["at"] >= 1 for body in hook.taken] == [True, True]
