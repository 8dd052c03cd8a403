import pytest

from monitor_core.protocol import messages
from monitor_core.protocol.frame import ProtocolError
from monitor_core.protocol.messages import Controls, Heartbeat, Receipt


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
    assert messages.parse(Heartbeat, heartbeat.model_dump_json()) == heartbeat


def test_a_control_of_a_later_release_is_ignored():
    receipt = messages.parse(Receipt, '{"controls": {"every": 5}}')
    assert receipt.controls == Controls()


@pytest.mark.parametrize("text", ["{", '{"heeds": 3}', '{"heeds": [""]}'])
def test_a_malformed_heartbeat_breaks_the_protocol(text):
    with pytest.raises(ProtocolError, match="is invalid"):
        messages.parse(Heartbeat, text)
