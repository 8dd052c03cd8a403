import json

import pytest

from monitor_core.protocol import messages
from monitor_core.protocol.controls import Controls, Heartbeat
from monitor_core.protocol.frame import ProtocolError
from monitor_core.protocol.messages import Receipt


class Later(Controls):
    every: int | None = None


def received(receipt):
    return messages.parse(Receipt, receipt.model_dump_json())


def test_a_request_adds_to_earlier_ones():
    both = Later(stop=True, every=2) | Later(every=5) | Later()
    assert both == Later(stop=True, every=5)
    assert both.asked == ("stop", "every")
    assert Controls().asked == ()


def test_a_receipt_carries_the_controls_and_a_heartbeat_those_that_are_heeded():
    receipt = received(Receipt(controls=Controls(stop=True)))
    assert receipt.controls.stop
    heartbeat = Heartbeat(heeds={"stop", "every"})
    assert messages.parse_heartbeat(messages.encode_heartbeat(heartbeat, receipt)) == heartbeat


def test_a_control_of_a_later_release_is_ignored():
    receipt = messages.parse(Receipt, '{"controls": {"every": 5}, "stop": false}')
    assert receipt.controls == Controls()


@pytest.mark.parametrize("text", ["{", '{"heeds": 3}', '{"heeds": [""]}'])
def test_a_malformed_heartbeat_breaks_the_protocol(text):
    with pytest.raises(ProtocolError, match="is invalid"):
        messages.parse_heartbeat(text)


@pytest.mark.parametrize("stop", [False, True])
def test_the_flag_is_written_and_read_for_the_first_release(stop):
    assert json.loads(Receipt(controls=Controls(stop=stop)).model_dump_json())["stop"] is stop
    assert messages.parse(Receipt, json.dumps({"stop": stop})).controls == Controls(stop=stop)


@pytest.mark.parametrize(("heeds", "word"), [((), "beat"), (("stop",), "listening")])
def test_the_words_are_sent_to_and_taken_from_the_first_release(heeds, word):
    receipt = messages.parse(Receipt, '{"acked": 3, "stop": false}')
    assert messages.encode_heartbeat(Heartbeat(heeds={*heeds, "every"}), receipt) == word
    assert messages.parse_heartbeat(word) == Heartbeat(heeds=heeds)
