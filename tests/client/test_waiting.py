import threading

from monitor_client.waiting import SignalSafeEvent


def test_a_wait_ends_even_if_its_time_runs_out_just_as_it_begins():
    """``SimpleQueue.get`` then waits for ever, in Python 3.11."""
    event = SignalSafeEvent()

    def wait_briefly():
        for _ in range(20_000):
            event.set()
            event.wait(1)
            event.wait(1e-9)

    waiter = threading.Thread(target=wait_briefly, daemon=True)
    waiter.start()
    waiter.join(60)

    assert not waiter.is_alive()
