"""Access, limits, clients that stall or leave, and the command's life cycle."""

import signal
import subprocess
import sys

import pytest
from live_server import COMMAND, PATIENCE, as_command, events, eventually, in_process, paused

from gpt2_engine.server import Access, Limits, create_app
from gpt2_engine.server.errors import ApiError

LONG = {"prompt": ["a"] * 100, "max_tokens": 1000, "ignore_eos": True, "logprobs": 19}
LONG_TOKENS = 100_000


def test_a_key_guards_everything_but_health(small):
    app = create_app(small, access=Access("s3cret"))
    with in_process(app) as server:
        for route in app.routes:
            method = min(route.methods)
            for value in (None, "Bearer", "Bearer wrong", "Bearer s3cre", "Basic s3cret", "Bearer é"):
                status = server.request(method, route.path, headers={"authorization": value}).status_code
                assert status == (200 if route.path == "/health" else 401)
        headers = {"authorization": "bearer s3cret", "host": "models.test"}
        assert server.post("/v1/completions", json={}, headers=headers).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"authorization": "Bearer"}, 200),
        ({"host": "localhost:8000"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"host": "localhost:8000", "origin": "http://localhost:8000"}, 200),
        ({"host": "page.test:8000"}, 403),
        ({"host": "localhost.page.test"}, 403),
        ({"host": "page.test", "origin": "http://page.test"}, 403),
        ({"origin": "https://page.test", "content-type": "text/plain"}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_without_a_key_other_sites_pages_are_refused(server, headers, status):
    assert server.post("/v1/completions", data="{}", headers=headers).status_code == status


def test_listed_names_and_other_addresses():
    page = {"host": "models.test:8000", "origin": "https://page.test"}
    for access, headers, arrived_at, allowed in [
        (Access(hosts=["Models.test", "page.test"]), page, "127.0.0.1", True),
        (Access(hosts=["models.test"]), page, "::ffff:127.0.0.1", False),
        (Access(hosts="*"), page, "::1", True),
        (Access(), {"host": "models.test"}, "192.0.2.1", True),
        (Access(), page, "192.0.2.1", False),
        (Access(loopback_only=True), {}, "192.0.2.1", False),
    ]:
        if allowed:
            access.check(headers, arrived_at)
        else:
            with pytest.raises(ApiError):
                access.check(headers, arrived_at)


def test_a_large_body_is_refused_before_it_ends(small):
    with in_process(create_app(small, limits=Limits(max_body_bytes=1000))) as server:
        with server.begin({}, length=10**12) as connection:
            assert connection.recv(12) == b"HTTP/1.1 413"
        response = server.post("/tokenize", data=iter([b" " * 600] * 2))  # chunked, so of unknown length
        assert (response.status_code, response.json()["error"]["code"]) == (413, "limit_exceeded")


@pytest.mark.parametrize("limits", [Limits(max_queue=1), Limits(max_queue_bytes=100)])
def test_a_full_queue_is_a_429(small, limits):
    with in_process(create_app(small, limits=limits)) as server:
        with paused(small):
            first = server.begin({})
            eventually(lambda: server.metric("prompt_tokens_total"))
            response = server.complete()
            assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        with first:
            assert first.recv(12) == b"HTTP/1.1 200"
        eventually(server.is_idle)
        assert server.complete().status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_work(small, stream):
    with in_process(create_app(small)) as server:
        with server.begin(LONG | {"stream": stream}):
            eventually(lambda: server.metric("cache_blocks_held"))
        eventually(server.is_idle)
        assert server.metric("completion_tokens_total") < LONG_TOKENS
        assert server.metric("requests_total", status="499") == (not stream)


def test_a_client_that_stalls_frees_its_work(small):
    with in_process(create_app(small, limits=Limits(max_stall_seconds=1))) as server:
        with server.begin({}, length=100) as writer, server.begin(LONG | {"stream": True}):
            assert writer.recv(12) == b"HTTP/1.1 408"
            eventually(lambda: server.metric("completion_tokens_total") and server.is_idle())
        assert server.metric("completion_tokens_total") < LONG_TOKENS


def test_sigterm_finishes_running_requests_and_no_prompt_is_logged(small_folder, tmp_path):
    with as_command(tmp_path / "log", "--model", small_folder, GPT2_ENGINE_API_KEY="s3cret") as server:
        assert server.complete().status_code == 401
        server.headers["authorization"] = "Bearer s3cret"
        assert (
            server.post("/v1/completions?prompt=private", json={"prompt": ["private", 1]}).status_code == 400
        )
        body = {"prompt": "private", "n": 8, "max_tokens": 1000, "ignore_eos": True, "stream": True}
        response = server.post("/v1/completions", json=body, stream=True)
        server.process.send_signal(signal.SIGTERM)
        reasons = [frame["choices"][0]["finish_reason"] for frame in events(response.content.decode())]
        assert reasons.count("length") == 8
        assert server.process.wait(PATIENCE) == 0
        (line,) = server.log.read_text().splitlines()
        assert "private" not in line and "s3cret" not in line


def test_a_second_interrupt_stops_at_once(small_folder, tmp_path):
    with as_command(tmp_path / "log", "--model", small_folder) as server, server.begin({}, length=100):
        eventually(lambda: server.metric("queue_length"))
        eventually(lambda: server.process.send_signal(signal.SIGINT) or server.process.poll() is not None)
        assert server.process.returncode == -signal.SIGINT
        assert len(server.log.read_text().splitlines()) == 1


def refusal(command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 1
    return " ".join(done.stderr.split())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "0.0.0.0"], "--allow-unauthenticated"),
        (["--api-key", ""], "not empty"),
        (["--max-n", "0"], "max_n must be at least 1"),
    ],
)
def test_the_command_refuses_before_it_loads_a_model(tmp_path, flags, cause):
    assert cause in refusal([*COMMAND, "--model", tmp_path, *flags])


def test_a_port_in_use_is_named(server, tmp_path):
    assert f"port {server.port}" in refusal([*COMMAND, "--model", tmp_path, "--port", str(server.port)])


def test_a_missing_extra_is_named():
    script = "import sys; sys.modules['fastapi'] = None; from gpt2_engine.cli import main; main()"
    assert "pip install '.[serve]'" in refusal([sys.executable, "-c", script, "serve"])
