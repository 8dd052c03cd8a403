import argparse
import json

import pytest

import monitor_client as mc
from monitor_client.lifecycle.metadata import to_json
from monitor_core import masking
from monitor_core.protocol.messages import Origin
from monitor_core.protocol.records import Ending, RunUpdate

from harness import wire

SECRET = "password hf_token token apiKey WANDB_API_KEY aws_secret_access_key db.passwd authToken"
ORDINARY = "max_tokens pad_token eosToken tokenizer token_id key rng_key password_file subtoken"


def everywhere(name, value):
    return [
        json.dumps(to_json(argparse.Namespace(**{name: value}))),
        json.dumps(to_json({"outer": [{name: [value]}]})),
        " ".join(masking.command(["train.py", f"--{name}", value])),
        " ".join(masking.command(["train.py", f"--{name}={value}"])),
        " ".join(masking.command(["train.py", f"+{name}={value}"])),
        masking.text(f"Settings(rate=1, {name}={value!r})"),
        masking.text(f"KeyError: { ({name: value}) }"),
        masking.text(f'    {name} = "{value}"'),
        masking.text(f"https://host/path?a=1&{name}={value}&b=2"),
    ]


@pytest.mark.parametrize("name", SECRET.split())
def test_a_secret_is_hidden_wherever_it_is_named(name):
    assert [shown for shown in everywhere(name, "zq1") if "zq1" in shown or name not in shown] == []


@pytest.mark.parametrize("name", ORDINARY.split())
def test_an_ordinary_setting_is_kept_everywhere(name):
    assert [shown for shown in everywhere(name, "zq2") if "zq2" not in shown] == []


def test_switches_and_places_in_a_vocabulary_are_kept():
    config = {"use_auth_token": True, "hf_token": None, "password": "", "query_token": 103}
    typed = ("--use-auth-token", "--steps", "5", "--query-token", "103")

    assert to_json(config) == config
    assert masking.command(typed) == typed
    assert to_json({"password": 1234, "token": 1234}) == {"password": "***", "token": "***"}


def test_only_the_secret_goes_from_a_text():
    said = "at redis://me:p@ss@host:1/0?token=a+b&x with Login(password='a b', user='me')"

    assert masking.text(said) == (
        "at redis://me:***@host:1/0?token=***&x with Login(password='***', user='me')"
    )
    assert masking.text("token = next(tokens)") == "token = next(tokens)"


def test_a_value_that_equals_a_password_is_still_a_setting():
    config = {"password": "postgres", "engine": "postgres"}

    assert to_json(config) == {"password": "***", "engine": "postgres"}


def test_our_token_is_hidden_under_any_name(monkeypatch):
    monkeypatch.setenv("JAX_MONITOR_TOKEN", "ours")

    assert masking.command(["T=ours", "hours"]) == ("T=***", "hours")


def test_no_secret_reaches_the_store_through_a_traceback(script, server):
    code = """
        import os, sys
        config = {"hf_token": "hf_" + "of-the-config", "pad_token": "<pad>"}
        with mc.run(config=config):
            url = os.environ["JAX_MONITOR_URL"]
            raise ValueError(config["hf_token"], sys.argv[2], os.environ["MY_API_KEY"], url[-10:])
    """
    url = f"{server.url}/?token=of-the-url"
    process = script(code, "--password", "of-the-command", url=url, MY_API_KEY="of-the-shell")

    stored = (server.store / process.finish(1).run_id / "zarr.json").read_text()

    assert "ValueError: ('***', '***', '***', '***')" in stored
    assert "<pad>" in stored
    assert "of-the-" not in stored


@pytest.mark.parametrize(
    ("said", "kept"),
    [
        ("password: zq, user: me", "password: ***, user: me"),
        ("Password = zq", "Password = ***"),
        ("password=z&q,q next", "password=*** next"),
        ("API key: zq", "API key: ***"),
        ("-H 'Authorization: Bearer zq' -v", "-H 'Authorization: Bearer ***' -v"),
        ("X-Api-Key:zq", "X-Api-Key:***"),
        ("sent Bearer zq1.zq2", "sent Bearer ***"),
        ("['a', '--password', 'z q', '-v']", "['a', '--password', '***', '-v']"),
        ("train --hf-token zq --steps 5", "train --hf-token *** --steps 5"),
        ("api_keys=['z]q', ['zq']], n=1", "api_keys=***, n=1"),
        ("'secrets': {'a': 'zq'}}", "'secrets': ***}"),
        (r'"{\"token\": \"zq\"}"', r'"{\"token\": \"***\"}"'),
        (r'token="z\"q" a', 'token="***" a'),
        ("git+https://zq@host/x", "git+https://***@host/x"),
        ("https://zq:x-oauth-basic@host", "https://***:x-oauth-basic@host"),
        ("https://hooks.slack.com/services/T0/B0/zq ok", "https://hooks.slack.com/*** ok"),
        ("https://discord.com/api/webhooks/1/zq", "https://discord.com/api/webhooks/***"),
        ("https://a.webhook.office.com/webhookb2/zq", "https://a.webhook.office.com/***"),
        ("tgram://zq/1", "tgram://***"),
        ("https://h/a?X-Amz-Signature=zq&b=1", "https://h/a?X-Amz-Signature=***&b=1"),
        ("https://h/a?sv=1&sig=zq%3D", "https://h/a?sv=1&sig=***"),
        ("hf_" + "zq" * 17, "***"),
    ],
)
def test_a_secret_is_known_by_its_label_or_its_form(said, kept):
    assert masking.text(said) == masking.text(kept) == kept
    assert to_json({"a": said}) == {"a": kept}


@pytest.mark.parametrize(
    "said",
    [
        "loss per token: 2, ms/token=1.5, pad token: <pad>, max_tokens: 5, key: a",
        "password = read(path)",
        "ssh://git@host/x and abfs://data@account/x and https://host/@me?a=b@c",
        "https://github.com/a/b/blob/main/hooks/useThing.ts",
        "the Bearer of news",
        "--use-auth-token --steps 5",
    ],
)
def test_ordinary_text_is_kept(said):
    assert masking.text(said) == said


def test_options_and_containers_in_a_config_are_hidden():
    config = {"argv": ["--password", 123, "--n", 1], "secrets": {"a": ["zq"]}, "num_secrets": 3}

    assert to_json(config) == config | {
        "argv": ["--password", "***", "--n", 1],
        "secrets": {"a": ["***"]},
    }


@pytest.mark.parametrize(
    "piece", ['a="x', 'token="x', "token=[", "://a", "a.", "-a", " ", "a ", "token=1.1", "/hook/"]
)
def test_no_text_takes_quadratic_time(piece):
    """That would be hours, and so far past any test's timeout."""
    assert masking.text(piece * (500_000 // len(piece)))


def test_a_run_s_name_and_tags_are_masked_before_they_are_spooled(new_server, spool):
    with mc.run("token=zq1", tags=["password: zq2"], server=new_server().url):
        mc.snapshot("x", 1, 0)

    files = [path.read_bytes() for path in spool.rglob("*") if path.is_file()]
    assert (b"password: ***" in b"".join(files), b"=zq1" in b"".join(files)) == (True, False)


def test_the_server_masks_what_a_writer_has_not(server):
    origin = Origin(started=0, config={"password": "zq1"}, command=("--token", "zq2"))
    with wire.Wire(
        server, wire.hello(name="token=zq3").model_copy(update={"origin": origin})
    ) as writer:
        ending = Ending(status="failed", error="password: zq4")
        writer.commit(1, revisions=(RunUpdate(note="password: zq5"),), ending=ending)

    stored = (server.store / writer.id / "zarr.json").read_text()
    assert ("password: ***" in stored, "zq" in stored) == (True, False)
