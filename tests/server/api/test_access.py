import json
import os

import httpx
import pytest
from websockets.exceptions import ConnectionClosedError, InvalidStatus

import monitor_client as mc

from harness import wire
from harness.processes import Server, until
from harness.stored import Stored

TOKEN = "s3cr3t+/=&token"
READ_TOKEN = "s3cr3t-to-read"
SOCKETS = ["api/ingest", "api/runs/any/live"]


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    server = Server(
        tmp_path_factory.mktemp("guarded"), "--read-token", READ_TOKEN, token=TOKEN
    ).start()
    yield server
    server.kill()
    assert "s3cr3t" not in server.process.stdout + server.process.stderr
    assert "Traceback" not in server.process.stderr


@pytest.fixture
def stranger(guarded):
    with httpx.Client(base_url=guarded.url, trust_env=False) as client:
        yield client


def handshake(server, path, **headers):
    try:
        with wire.open_socket(server, path, additional_headers=headers):
            return 101
    except InvalidStatus as error:
        return error.response.status_code


@pytest.mark.parametrize("header", ["", "Bearer wrong", "Bearer", f"Basic {TOKEN}"])
def test_everything_but_health_needs_the_token(guarded, stranger, header):
    paths = [
        "/",
        "/docs",
        "/openapi.json",
        "/runs/a",
        "/assets/a",
        "/api/runs",
        "/api/runs/a",
        "/api/access",
        "/metrics",
        "/x",
    ]

    statuses = {stranger.get(path, headers={"Authorization": header}).status_code for path in paths}

    assert statuses == {401}
    assert [handshake(guarded, path, Authorization=header) for path in SOCKETS] == [401, 401]
    assert stranger.get("/api/health").status_code == 200


@pytest.mark.parametrize("how", ["header", "cookie"])
def test_the_read_token_shows_everything_and_changes_nothing(guarded, stranger, how):
    with wire.Wire(guarded, additional_headers={"Authorization": f"Bearer {TOKEN}"}) as writer:
        writer.commit(1, wire.block([0]), ending=wire.FINISHED)
    headers, path = {"Authorization": f"Bearer {READ_TOKEN}"}, f"/api/runs/{writer.id}"
    if how == "cookie":
        cookie = stranger.get("/", params={"token": READ_TOKEN}).headers["set-cookie"]
        headers = {"Cookie": cookie.partition(";")[0]}
    stranger.headers.update(headers)

    reads = [stranger.get(each) for each in (path, f"{path}/zarr/zarr.json", "/metrics")]
    writes = [
        stranger.delete(path),
        stranger.patch(path, json={"name": "x"}),
        stranger.post(f"{path}/stop"),
        stranger.post(f"{path}/describe", json={"series": "x", "draws": True}),
        stranger.post(f"{path}/mute", json={"kind": "r_hat"}),
    ]

    assert [response.status_code for response in reads + writes] == [200] * 3 + [403] * 5
    assert [handshake(guarded, each, **headers) for each in SOCKETS] == [403, 101]
    assert stranger.get("/api/access").json() == {"write": False}
    assert guarded.http.get("/api/access").json() == {"write": True}
    assert guarded.run(writer.id)["name"] == "by hand"


def test_the_token_in_an_address_is_traded_for_a_cookie(stranger):
    response = stranger.get("/runs/abc", params={"token": TOKEN}, follow_redirects=True)

    assert (response.status_code, response.url.raw_path) == (200, b"/runs/abc")
    cookie = response.history[-1].headers["set-cookie"]
    assert "HttpOnly" in cookie
    assert "s3cr3t" not in cookie
    assert stranger.get("/api/runs").status_code == 200


@pytest.mark.parametrize("target", ["//other.invalid", "https://other.invalid", "/\\a", "\r\nA: b"])
def test_logging_in_never_leads_elsewhere(guarded, stranger, target):
    response = stranger.post("/", data={"token": TOKEN, "next": target})

    assert str(response.next_request.url).startswith(f"{guarded.url}/")


def test_the_login_page_keeps_text_as_text(stranger):
    response = stranger.post("/", data={"token": "wrong", "next": '"><script>'})

    assert (response.status_code, "<script>" in response.text) == (401, False)


def test_a_client_needs_the_token_and_never_records_it(guarded, script, spool):
    code = "import sys\nwith mc.run(config={'argv': sys.argv}): mc.snapshot('x', 1, 0)"

    refused = script(code, url=guarded.url).finish()
    accepted = script(code, "--key", TOKEN, url=guarded.url, token=TOKEN).finish()
    offline = script(code, f"--key={TOKEN}", url="127.0.0.1:1", token=TOKEN).finish()

    assert "needs a token. Set JAX_MONITOR_TOKEN" in refused.stderr
    assert not (guarded.store / refused.run_id).exists()
    stored = Stored(guarded.store / accepted.run_id)
    assert stored["x"].value.tolist() == [1]
    spooled = [path.read_text() for path in spool.glob("*/writer.json")]
    assert "s3cr3t" not in json.dumps([stored.attrs, accepted.stderr, offline.stderr, spooled])


def test_a_host_that_is_not_loopback_gets_a_generated_token(new_server, monkeypatch):
    server = new_server("--host", "0.0.0.0").start()
    token = server.process.expect(r"JAX_MONITOR_TOKEN=(\S{20,})")[1]

    assert server.http.get("/api/runs").status_code == 401
    with mc.run(server=server.process.expect(r"dashboard at (\S+)")[1]) as run:
        assert token not in run.url
    assert until(lambda: Stored(server.store / run.id).attrs["status"] == "finished")


def test_a_generated_token_outlives_a_restart_and_only_its_owner_can_read_it(new_server):
    server = new_server("--read-token", READ_TOKEN).start()
    with mc.run(server=server.process.expect(r"dashboard at (\S+)")[1]) as run:
        mc.snapshot("x", 1, 0)
        run.flush()
        server.kill()
        server.start()
        mc.snapshot("x", 2, 1)

    assert Stored(server.store / run.id)["x"].value.tolist() == [1, 2]
    assert os.stat(server.process.expect(r"the token in (\S+)\. ")[1]).st_mode & 0o077 == 0


@pytest.mark.parametrize("origin", ["http://other.invalid", "http://127.0.0.1:1", "null", ""])
def test_a_foreign_page_can_neither_read_nor_write(server, guarded, origin):
    for target, headers in [(server, {}), (guarded, {"Authorization": f"Bearer {TOKEN}"})]:
        assert target.http.get("/api/runs", headers={"Origin": origin}).status_code == 403
        assert {handshake(target, path, Origin=origin, **headers) for path in SOCKETS} == {403}
        assert handshake(target, SOCKETS[0], Origin=target.url, **headers) == 101


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:9", 200), ("[::1]:9", 200), ("other.invalid", 403), ("127.0.0.1.invalid", 403)],
)
def test_a_foreign_name_for_this_machine_is_refused(server, host, status):
    headers = {"Host": host, "Origin": f"http://{host}", "X-Forwarded-Host": "localhost"}

    assert server.http.get("/api/runs", headers=headers).status_code == status


def test_a_proxy_is_let_in_by_name_or_by_its_forwarded_host(server, new_server):
    allowing = new_server("--allow-host", "https://Hub.invalid/").start()
    origin = {"Origin": "https://hub.invalid"}

    for target, headers in [
        (allowing, {"Host": "hub.invalid", **origin}),
        (allowing, origin),
        (server, {"X-Forwarded-Host": "hub.invalid", **origin}),
    ]:
        assert target.http.get("/api/runs", headers=headers).status_code == 200
    assert "--allow-host" in server.http.get("/", headers={"Host": "hub.invalid"}).text


def test_pages_carry_a_content_security_policy(server, stranger):
    for response in (server.http.get("/"), stranger.get("/")):
        policy = response.headers["content-security-policy"]
        assert "default-src 'self'" in policy
        assert "unsafe" not in policy


def test_a_plus_in_the_address_of_a_page_is_part_of_the_token(stranger):
    typed = f"/?token={TOKEN.replace('&', '%26')}"

    assert stranger.get(typed, follow_redirects=True).status_code == 200


@pytest.mark.parametrize(
    ("method", "path", "site", "destination", "status"),
    [
        ("GET", "/docs", "cross-site", "iframe", 200),
        ("GET", "/api/runs", "same-origin", "empty", 200),
        ("GET", "/api/runs", "cross-site", "iframe", 401),
        ("GET", "/api/runs", "cross-site", "script", 401),
        ("GET", "/metrics", "same-site", "image", 401),
        ("DELETE", "/api/runs/any", "cross-site", "empty", 401),
        ("GET", "/api/runs", "", "", 401),
    ],
)
def test_a_frame_s_cookie_counts_only_for_the_framed_page(
    guarded, stranger, method, path, site, destination, status
):
    login = stranger.post("/", data={"token": TOKEN}, headers={"Sec-Fetch-Dest": "iframe"})
    (cookie,) = (c for c in login.headers.get_list("set-cookie") if "Partitioned" in c)
    cookie = cookie.partition(";")[0]
    headers = {"Cookie": cookie, "Sec-Fetch-Site": site, "Sec-Fetch-Dest": destination}

    assert stranger.request(method, path, headers=headers).status_code == status
    assert handshake(guarded, SOCKETS[1], Cookie=cookie, Origin="http://localhost:8888") == 403


def log_in(server, token=TOKEN, **headers):
    with httpx.Client(base_url=server.url, trust_env=False, headers=headers) as browser:
        cookie = browser.post("/", data={"token": token}).headers["set-cookie"]
    return {"Cookie": cookie.partition(";")[0]}


def status_with(cookie, server):
    return httpx.get(f"{server.url}/api/runs", headers=cookie, trust_env=False).status_code


def test_signing_out_ends_that_browser_s_cookie_and_feeds_for_good(new_server):
    server = new_server(token=TOKEN).start()
    with wire.Wire(server, additional_headers={"Authorization": f"Bearer {TOKEN}"}) as writer:
        writer.commit(1, wire.block([0]))
    first, elsewhere = log_in(server), log_in(server)

    with wire.open_socket(server, f"api/runs/{writer.id}/live", additional_headers=first) as tab:
        tab.recv()
        again = log_in(server, **first)
        httpx.post(f"{server.url}/sign-out", headers=again, trust_env=False)
        with pytest.raises(ConnectionClosedError, match="1008"):
            list(tab)

    assert [status_with(each, server) for each in (first, again, elsewhere)] == [401, 401, 200]
    assert "Traceback" not in server.process.stderr
    server.kill()
    server.start()
    assert [status_with(each, server) for each in (first, elsewhere)] == [401, 200]
