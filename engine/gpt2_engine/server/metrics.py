"""What /metrics reports. Each app has a registry of its own, so several can share a process."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from gpt2_engine.engine import Engine
from gpt2_engine.runtime.loop import Stepper
from gpt2_engine.server.limits import Queue

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self, engine: Engine, queue: Queue) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, namespace="gpt2_engine", registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(name, text, namespace="gpt2_engine", registry=registry, buckets=SECONDS)

        def stepper() -> Stepper:
            return engine.client.loop.stepper

        self.requests = counter("requests", "HTTP requests; 499 if the client left first.", "route", "status")
        self.failures = counter("failures", "Completions that the engine failed, in a stream or not.")
        self.prompt_tokens = counter("prompt_tokens", "Tokens in accepted prompts.")
        self.completion_tokens = counter("completion_tokens", "New tokens.")
        self.first_token_seconds = histogram(
            "first_token_seconds", "From acceptance to a stream's first token."
        )
        self.completion_seconds = histogram("completion_seconds", "From acceptance to the last token.")
        for name, text, read in (
            ("queue_length", "Requests running or waiting.", lambda: queue.length),
            ("queue_bytes", "Memory promised to them.", lambda: queue.bytes),
            ("running_sequences", "Sequences in the batch.", lambda: len(stepper().scheduler.running)),
            ("cache_blocks", "Blocks in the KV cache.", lambda: stepper().blocks.count),
            ("cache_blocks_reserved", "Blocks promised to sequences.", lambda: stepper().blocks.reserved),
            ("cache_blocks_held", "Blocks that sequences have filled.", lambda: stepper().blocks.held),
        ):
            Gauge(name, text, namespace="gpt2_engine", registry=registry).set_function(read)
