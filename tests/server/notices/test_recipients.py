import json
import sys
import time
from email.utils import formatdate

import httpx
import pytest
import requests

from monitor_server.cli import main
from monitor_server.notices import recipients
from monitor_server.notices.recipients import Notice

from harness.hooks import Hook

LINK = "http://here/runs/r"
NOTICE = Notice(text=f"a <b>\n{LINK}", kind="lost", run="r", url=LINK, id="1")
DISCORD = "https://discord.com/api/webhooks/1234/s3cret"
WORKFLOW = "workflows/abc/triggers/manual/paths/invoke?api-version=1&sv=1.0&sig=s3cret"
TEAMS = f"https://prod-1.westus.logic.azure.com:443/{WORKFLOW}"


@pytest.fixture
def hook(monkeypatch):
    """It gets every request, whichever host that names, so that none leaves this machine."""
    with Hook() as hook, httpx.HTTPTransport() as direct:
        request, handle = requests.Session.request, httpx.HTTPTransport.handle_request

        def requested(session, method, url, **options):
            return request(session, method, hook.url, **options)

        def handled(_, asked):
            return handle(direct, httpx.Request("POST", hook.url, content=asked.read()))

        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(requests.Session, "request", requested)
        monkeypatch.setattr(httpx.HTTPTransport, "handle_request", handled)
        yield hook


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("hooks.invalid/s3cret", "address 1 has no scheme"),
        ("https:///s3cret", "https address 1 is malformed"),
        ("http://127.0.0.1:s3cret", "http address 1 is malformed"),
        ("http://127.0.0.1/s3cret x", "http address 1 is malformed"),
        ("json://127.0.0.1/s3cret", 'pip install "jax-monitor[notify]"'),
        (DISCORD, 'pip install "jax-monitor[notify]"'),
        (TEAMS, 'pip install "jax-monitor[notify]"'),
    ],
)
def test_an_address_that_cannot_work_stops_the_server_s_start_and_is_not_shown(
    url, said, tmp_path, capsys, monkeypatch
):
    monkeypatch.setitem(sys.modules, "apprise", None)

    assert main(["serve", "--store", str(tmp_path / "runs"), "--port", "0", "--notify", url]) == 1

    assert said in (error := capsys.readouterr().err)
    assert "s3cret" not in error


def test_other_schemes_go_through_apprise_which_logs_nothing(caplog):
    with pytest.raises(ValueError, match="Apprise does not take nonesuch address 1"):
        recipients.parse(["nonesuch://s3cret"])
    with Hook() as hook:
        (recipient,) = recipients.parse([f"json://{hook.address}/s3cret"])
        recipient.send(NOTICE)
        hook.status = 500
        with pytest.raises(recipients.UndeliveredError):
            recipient.send(NOTICE)

    assert [(body["title"], body["message"]) for body in hook.taken] == [
        ("jax-monitor: lost", "a <b>\nhttp://here/runs/r")
    ]
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("url", "field"),
    [
        (DISCORD, "content"),
        ("https://ptb.discordapp.com/api/v10/webhooks/1234/s3cret?thread_id=5", "content"),
        (TEAMS, "attachments"),
        (
            f"https://a.b.environment.api.powerplatform.com/powerautomate/automations/direct/{WORKFLOW}",
            "attachments",
        ),
        (f"{DISCORD}/slack", "text"),
        ("https://hooks.slack.com/services/T1/B1/s3cret", "text"),
        ("https://example.org/hook", "text"),
    ],
)
def test_a_pasted_webhook_gets_the_notice_in_the_field_that_its_service_shows(hook, url, field):
    recipients.parse([url])[0].send(NOTICE)

    assert json.dumps(hook.taken[0][field]).count(LINK) == 1


@pytest.mark.parametrize("url", ["https://example.org/hook", DISCORD, TEAMS])
def test_only_a_refusal_that_cannot_pass_is_final(hook, url, caplog):
    finals = {}
    for hook.status in (404, 503):
        with pytest.raises(recipients.UndeliveredError, match=f"HTTP {hook.status}") as caught:
            recipients.parse([url])[0].send(NOTICE)
        finals[hook.status] = caught.value.final

    assert (finals, caplog.text) == ({404: True, 503: False}, "")


def test_retry_after_is_read_as_seconds_or_as_a_date(hook):
    waits, hook.status = [], 429
    for hook.retry_after in ("3600", formatdate(time.time() + 3600, usegmt=True), "soon", "nan"):
        with pytest.raises(recipients.UndeliveredError) as caught:
            recipients.parse([hook.url])[0].send(NOTICE)
        assert not caught.value.final
        waits.append(caught.value.wait)

    assert waits == pytest.approx([3600, 3600, 0, 0], abs=300)


def test_a_webhook_goes_through_the_proxy_unless_it_is_on_loopback(monkeypatch):
    with Hook() as proxy, Hook() as hook:
        variables = {"http_proxy": proxy.address, "all_proxy": "socks5://127.0.0.1", "no_proxy": ""}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        for recipient in recipients.parse(["http://hooks.invalid/a", hook.url]):
            recipient.send(NOTICE)

    assert (len(proxy.taken), len(hook.taken)) == (1, 1)
