"""The bus inside a process and the one on Valkey, with the tunnels that they carry."""

import asyncio
from contextlib import aclosing, asynccontextmanager

import pytest

from monitor_core.protocol import limits
from monitor_server.cluster.bus import BusError
from monitor_server.cluster.tunnels import Multiplexer
from monitor_server.concurrency import Closed


def on_two_buses(test):
    def run(join, monkeypatch):
        async def main():
            async with aclosing_buses(join(), join()) as buses, asyncio.timeout(60):
                await test(*buses, monkeypatch)

        asyncio.run(main())

    return run


@asynccontextmanager
async def aclosing_buses(*buses):
    try:
        yield buses
    finally:
        for bus in buses:
            await bus.close()


@asynccontextmanager
async def tunnel(a, b):
    """Both ends of one, and the task that serves the far one."""
    near, arrived = Multiplexer(a), asyncio.Queue()

    async def answer(end):
        arrived.put_nowait(end)
        await asyncio.Event().wait()

    tasks = [
        asyncio.create_task(multiplexer.serve(answer)) for multiplexer in (near, Multiplexer(b))
    ]
    try:
        async with near.open(b.address) as end:
            yield end, await arrived.get(), tasks[1]
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@on_two_buses
async def test_a_lease_has_one_holder_until_that_one_releases_it(a, b, monkeypatch):
    monkeypatch.setattr(limits, "LEASE_SECONDS", 600)
    assert await a.holder("run") is None
    assert await a.lease(["run"]) == [a.address]
    assert await b.lease(["other", "run"]) == [b.address, a.address]

    await b.release("run")
    assert await b.holder("run") == a.address
    await a.release("run")
    assert await b.lease(["run"]) == [b.address]


@on_two_buses
async def test_a_lease_lapses_unless_it_is_renewed(a, b, monkeypatch):
    monkeypatch.setattr(limits, "LEASE_SECONDS", 0.2)
    await a.lease(["renewed", "forgotten"])
    monkeypatch.setattr(limits, "LEASE_SECONDS", 600)
    await a.lease(["renewed"])

    while await b.lease(["forgotten"]) != [b.address]:  # noqa: ASYNC110 - only time passes
        await asyncio.sleep(0.02)

    assert await a.lease(["renewed", "forgotten"]) == [a.address, b.address]


@on_two_buses
async def test_every_listener_hears_an_announcement(a, b, monkeypatch):
    async with aclosing(a.listen()) as near, aclosing(b.listen()) as far:
        assert (await anext(near), await anext(far)) == (None, None)

        await a.announce(b"\0news")

        assert (await anext(near), await anext(far)) == (b"\0news", b"\0news")


@on_two_buses
async def test_a_tunnel_keeps_order_and_holds_back_a_sender_that_is_not_read(a, b, monkeypatch):
    messages, sent = [x for n in range(12) for x in (f"é{n}", bytes([n]) * limits.MIB)], []

    async def send():
        for message in messages:
            await near.send(message)
            sent.append(message)

    async with tunnel(a, b) as (near, far, _):
        sending = asyncio.create_task(send())
        for _ in range(3):
            await far.send("there and back")
            assert await near.receive() == "there and back"
        assert len(sent) == 8

        assert [await far.receive() for _ in messages] == messages
        await sending


@on_two_buses
async def test_a_tunnel_closes_rather_than_skip_a_message(a, b, monkeypatch):
    async def lose(*_):
        lost.set()
        raise BusError

    lost = asyncio.Event()
    async with tunnel(a, b) as (near, far, _):
        await near.send("first")
        assert await far.receive() == "first"
        with monkeypatch.context() as patch:
            patch.setattr(a, "send", lose)
            await near.send("second")
            await lost.wait()
        await near.send("third")

        for end in (far, near):
            with pytest.raises(Closed):
                await end.receive()


@on_two_buses
async def test_a_tunnel_to_a_server_that_has_died_closes_and_no_new_one_opens(a, b, monkeypatch):
    async with tunnel(a, b) as (near, _, server):
        monkeypatch.setattr(limits, "LEASE_SECONDS", 0.2)
        server.cancel()

        with pytest.raises(Closed):
            await near.receive()
        with pytest.raises(Closed):
            async with Multiplexer(a).open(b.address):
                pass
