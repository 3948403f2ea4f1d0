"""Servers on loopback for the tests, and ways to watch them."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import requests
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

COMMAND = [sys.executable, "-m", "gpt2_engine", "serve"]
PATIENCE = 120  # seconds until a test gives up; none of them measures time


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def events(text):
    """The objects of an event stream, which must end with [DONE]."""
    *frames, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(frame.removeprefix("data: ")) for frame in frames]


class Server(requests.Session):
    def __init__(self, port):
        super().__init__()
        self.port, self.url, self.trust_env = port, f"http://127.0.0.1:{port}", False

    def request(self, method, url, **arguments):
        return super().request(method, self.url + url, timeout=PATIENCE, **arguments)

    def complete(self, **body):
        return self.post("/v1/completions", json=body)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name.removeprefix("gpt2_engine_") == name and labels.items() <= sample.labels.items()
        )

    def is_idle(self):
        gauges = (
            "queue_length",
            "queue_bytes",
            "running_sequences",
            "cache_blocks_reserved",
            "cache_blocks_held",
        )
        return not any(map(self.metric, gauges))

    def begin(self, body, length=None):
        """A connection that has sent a request, or with `length` part of one, and reads nothing yet."""
        data = json.dumps(body).encode()
        size = length or len(data)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n\r\n"
        connection = socket.create_connection(("127.0.0.1", self.port), PATIENCE)
        connection.sendall(head.encode() + data)
        return connection


@contextmanager
def in_process(app):
    with socket.create_server(("127.0.0.1", 0)) as listener, Server(listener.getsockname()[1]) as client:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def as_command(log, *flags, **environment):
    """`gpt2-engine serve` in a process of its own, which writes to the file `log`."""
    command = [*COMMAND, "--device", "cpu", "--port", "0", *map(str, flags)]
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | environment)

    def announcement():
        assert process.poll() is None, log.read_text()
        return re.search(r"http://127\.0\.0\.1:(\d+)\n", log.read_text())

    try:
        with Server(int(eventually(announcement)[1])) as client:
            client.process, client.log = process, log
            yield client
    finally:
        process.kill()
        process.wait()


@contextmanager
def paused(engine):
    """Holds the engine's loop between two steps."""
    engine.generate([0], max_new_tokens=1)  # starts its thread
    go_on = threading.Event()
    engine.client.loop.post(go_on.wait)
    try:
        yield
    finally:
        go_on.set()
