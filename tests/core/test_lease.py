import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from monitor_core import lease
from monitor_core.lease import HeldError, Lease
from monitor_core.protocol import limits

ELSEWHERE = "job-0-another_machine-1-1"


@pytest.fixture
def place(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LEASE_SECONDS", 0.5)
    return tmp_path / "lease"


def test_of_many_who_try_at_once_one_gets_it(place):
    together = threading.Barrier(8)

    def take(_):
        together.wait()
        with suppress(HeldError):
            return Lease(place, lease.new_address())

    for _ in range(30):
        with ThreadPoolExecutor(8) as pool:
            (winner,) = filter(None, pool.map(take, range(8)))
        winner.release()
        assert os.listdir(place.parent) == []


def test_a_holder_on_another_machine_is_known_by_its_beat_and_never_by_a_clock(place):
    held = Lease(place, ELSEWHERE)
    assert lease.held([place])[place].address == ELSEWHERE

    held._ended.set()  # as if it were paused
    (dead := place.with_name("dead") / f"{ELSEWHERE}.0").mkdir(parents=True)
    os.utime(dead, (2**32, 2**32))
    with pytest.raises(HeldError):
        Lease(dead.parent, lease.new_address())

    assert not lease.watch([place, dead.parent], lambda _: False)
    for each in (place, dead.parent):
        Lease(each, lease.new_address()).release()
    assert not held.renew()


def test_a_dead_process_of_this_machine_is_not_awaited(place):
    code = "import os, sys, pathlib; from monitor_core import lease as l; "
    code += "l.Lease(pathlib.Path(sys.argv[1]), l.new_address()); os._exit(0)"
    subprocess.run([sys.executable, "-c", code, place], check=True)
    assert os.listdir(place)

    Lease(place, lease.new_address()).release()


def test_the_copy_of_a_live_lease_is_nobodys(place):
    held = Lease(place, lease.new_address())
    (place.with_name("copy") / held.folder.name).mkdir(parents=True)

    assert list(lease.held([place, place.with_name("copy")])) == [place]
    held.release()


def test_one_who_has_lost_it_can_neither_delete_nor_release(place):
    (file := place.with_name("file")).touch()
    first = Lease(place, ELSEWHERE)
    second = Lease(place, lease.new_address(), outranks=lambda _: True)

    with pytest.raises(FileNotFoundError):
        first.discard(file)
    first.release()

    assert (file.exists(), second.renew()) == (True, True)
    second.release()
