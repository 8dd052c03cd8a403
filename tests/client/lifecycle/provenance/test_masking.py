import argparse
import json

import pytest

from monitor_client.lifecycle.provenance import masking
from monitor_client.lifecycle.provenance.config import to_json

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
