"""A Valkey that answers, but will not do all that the bus needs."""

import asyncio
from contextlib import aclosing, suppress

import pytest
import valkey

from monitor_server.cluster.bus import BusError
from monitor_server.cluster.valkey_bus import ValkeyBus

from harness.processes import until
from harness.services import Valkey


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        (["--rename-command", "BLMPOP", ""], "BLMPOP.*Redis 7"),
        (["--rename-command", "EVAL", ""], "EVAL.*no command disabled"),
        (["--user", "default", "on", "nopass", "~*", "+@all"], "Allow its user"),
        (["--maxmemory", "1"], "Raise its maxmemory"),
    ],
)
def test_an_unfit_valkey_is_refused_at_the_start(tmp_path, flags, fix):
    with Valkey(tmp_path, *flags) as unfit, pytest.raises(BusError, match=fix):
        ValkeyBus(unfit.url, "store")


def test_cluster_mode_is_refused_even_with_every_slot_on_one_node(tmp_path):
    with Valkey(tmp_path, "--cluster-enabled", "yes") as node, valkey.from_url(node.url) as admin:
        admin.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        until(lambda: "cluster_state:ok" in str(admin.execute_command("CLUSTER", "INFO")))

        with pytest.raises(BusError, match="cluster-enabled no"):
            ValkeyBus(node.url, "store")


def test_a_later_refusal_ends_listening_until_it_is_put_right(tmp_path):
    async def main(bus, admin):
        async with aclosing(bus.listen()) as heard:
            await anext(heard)
            admin.execute_command("ACL", "SETUSER", "default", "-rpush")
            with suppress(BusError):  # as a tunnel does
                await bus.send("another", [b"a user's rows"])
            await bus.announce(b"news")
            with pytest.raises(BusError, match=r"rpush.*Allow its user") as refusal:
                [each async for each in heard]
        assert "rows" not in str(refusal.value)
        with pytest.raises(BusError, match="rpush"):
            await anext(bus.listen())

        admin.execute_command("ACL", "SETUSER", "default", "+rpush")

        async with aclosing(bus.listen()) as heard:
            assert await anext(heard) is None
        await bus.close()

    with Valkey(tmp_path) as server, valkey.from_url(server.url) as admin:
        asyncio.run(asyncio.wait_for(main(ValkeyBus(server.url, "store"), admin), 60))
