import pytest
from hypothesis import given
from hypothesis import strategies as st

from monitor_client.recording.sender_state import (
    FIRST_RETRY_SECONDS,
    FRUITLESS_CONNECTIONS,
    LONGEST_RETRY_SECONDS,
    SenderState,
)
from monitor_core.protocol import frame, limits, messages
from monitor_core.protocol.messages import Controls, Heartbeat, Hello, Origin, Receipt, Ticket

HELLO = Hello(run="mine", writer="w", name="test", origin=Origin(started=0))
SPOOLED = 100


@pytest.fixture
def problems():
    return []


@pytest.fixture
def state(problems):
    return SenderState(HELLO, "http://there", problems.append)


def hear(state, now=0.0, spooled=SPOOLED, **fields):
    state.receive(Receipt(**fields), spooled, now)


def reconnect(state, **fields):
    state.lost("cut")
    state.retry()
    hello = state.connect()
    hear(state, **fields)
    return hello


def test_nothing_follows_hello_until_the_server_says_where_to_start(state):
    assert state.connect() == HELLO
    assert (state.send_after(), state.heartbeat(99), state.reached) == (None, None, False)

    hear(state, acked=7)

    assert (state.send_after(), state.reached) == (7, True)


def test_a_full_window_waits_for_a_receipt(state):
    hear(state)
    state.sent(1, limits.WINDOW_BYTES // 2)
    assert state.send_after() == 1
    state.sent(2, limits.WINDOW_BYTES // 2)
    assert state.send_after() is None

    hear(state, acked=1)

    assert state.send_after() == 2


def test_tiny_frames_fill_the_window_too(state):
    hear(state)
    count = 0
    while (after := state.send_after()) is not None:
        state.sent(count := after + 1, 1)

    assert count == limits.WINDOW_BYTES // limits.FRAME_MIN_CHARGE


@pytest.mark.parametrize("kept", [2, 0])
def test_a_new_connection_starts_from_what_its_server_has(state, kept):
    hear(state, acked=2)
    state.sent(3, limits.WINDOW_BYTES)

    reconnect(state, acked=kept)

    assert state.send_after() == kept


def test_pauses_double_to_a_bound_and_start_again_once_a_frame_is_stored(state):
    def fail(**receipt):
        state.connect()
        if receipt:
            hear(state, **receipt)
        state.lost("cut")
        return state.retry()

    pauses = [fail(), fail(acked=0), fail(), fail(), fail(), fail(), fail(acked=1)]

    assert pauses == [0.2, 0.4, 0.8, 1.6, *[LONGEST_RETRY_SECONDS] * 2, FIRST_RETRY_SECONDS]
    assert state.failures == 7


@pytest.mark.parametrize(
    ("receipt", "advances"),
    [
        ({"acked": 1}, True),
        ({"work": 1}, True),
        ({"work": 1, "trouble": "disk full"}, False),
        ({"watched": True}, False),
    ],
)
def test_advance_is_a_stored_frame_or_work_without_trouble(state, receipt, advances):
    hear(state, now=5.0, **receipt)

    assert (state.advanced_at == 5.0) == advances


def test_work_on_a_frame_that_fails_again_and_again_is_no_advance(state):
    hear(state)
    for count in range(1, FRUITLESS_CONNECTIONS + 2):
        reconnect(state, now=float(count), work=count)
    assert state.advanced_at == FRUITLESS_CONNECTIONS - 1

    hear(state, acked=1)
    hear(state, now=50.0, acked=1, work=50)

    assert state.advanced_at == 50


def test_a_problem_is_reported_once_and_lasts_until_a_frame_is_stored(state, problems):
    reconnect(state)
    reconnect(state)
    assert problems == ["cut"]

    hear(state, acked=1)

    assert (problems, state.problem) == (["cut", None], None)


def test_a_problem_also_ends_if_nothing_is_left_to_store(state, problems):
    reconnect(state, spooled=0)

    assert problems == ["cut", None]


def test_trouble_and_refusals_name_the_server(state, problems):
    hear(state, acked=1, trouble="disk full")
    state.refused("too large")

    assert problems == [
        "the server at http://there cannot write: disk full",
        "the server at http://there refused: too large",
    ]


def test_a_server_that_drains_is_no_problem_unless_they_all_hang_up(state):
    def hang_up(**receipt):
        state.connect()
        hear(state, **receipt)
        state.lost("closed", orderly=True)
        return state.problem

    assert [hang_up() for _ in range(FRUITLESS_CONNECTIONS)][-2:] == [None, "closed"]
    assert hang_up(acked=1) is None


def test_hanging_up_without_an_answer_is_a_problem(state):
    state.lost("closed", orderly=True)

    assert state.problem == "closed"


def test_a_ticket_is_shown_until_the_shared_run_has_stored_a_frame():
    ticket, runs = Ticket(key="job", by_hand=True, alive=(0, 1)), []
    state = SenderState(HELLO.model_copy(update={"ticket": ticket}), "", on_run=runs.append)
    hear(state, run="shared")

    before, after = reconnect(state, run="shared", acked=1), reconnect(state, acked=1)

    assert [(h.run, h.ticket) for h in (before, after)] == [("mine", ticket), ("shared", None)]
    assert runs == ["shared"]


def test_a_heartbeat_is_due_each_second_and_whenever_the_server_lacks_what_is_heeded(state):
    def beat(now):
        text = state.heartbeat(now)
        return text and messages.parse(Heartbeat, text).heeds

    hear(state)
    assert [beat(0.9), beat(1.0), beat(1.9)] == [None, set(), None]

    state.heeds = frozenset(["any control"])
    assert [beat(1.9), beat(1.9)] == [{"any control"}, None]

    reconnect(state, now=2.0)
    assert beat(2.0) == {"any control"}


def test_what_was_asked_for_is_kept_when_a_later_server_does_not_ask(state):
    hear(state, controls=Controls(stop=True))

    reconnect(state)

    assert state.controls == Controls(stop=True)


SIZES = st.sampled_from([1, limits.WINDOW_BYTES // 3, limits.WINDOW_BYTES + 1])
EVENTS = st.sampled_from(["send", "send", "send", "store", "store", "tell", "cut", "close"])


@given(st.lists(SIZES, min_size=1, max_size=12), st.lists(EVENTS, min_size=10, max_size=80))
def test_whatever_the_network_does_each_frame_is_stored_once_and_in_order(sizes, events):
    state, wire, stored = SenderState(HELLO, ""), [], []

    def send():
        if (after := state.send_after()) is not None and after < len(sizes):
            assert sum(map(frame.charge, sizes[state.acked : after])) < limits.WINDOW_BYTES
            state.sent(after + 1, sizes[after])
            wire.append(after + 1)

    def store():
        if wire:
            stored.append(wire.pop(0))

    def tell():
        hear(state, spooled=len(sizes), acked=len(stored))

    def cut(orderly=False):
        wire.clear()
        state.lost("cut", orderly)
        assert FIRST_RETRY_SECONDS <= state.retry() <= LONGEST_RETRY_SECONDS
        state.connect()

    actions = {"send": send, "store": store, "tell": tell, "cut": cut, "close": lambda: cut(True)}
    for event in [*events, *["tell", "send", "store"] * len(sizes), "tell"]:
        actions[event]()

    assert stored == list(range(1, len(sizes) + 1))
    assert (state.acked, state.problem) == (len(sizes), None)
