"""Ray Data stages and a Ray Serve deployment, with an engine in each worker. Ray schedules and retries."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any, Unpack

try:
    import pyarrow as pa
    from ray import serve
    from ray.data import ActorPoolStrategy, Dataset
except ImportError as error:
    raise ImportError(f"{error}; in a clone, run: pip install '.[ray]'") from error

from gpt2_engine.engine import Engine
from gpt2_engine.options import GenerateOptions, whole_number
from gpt2_engine.server.access import Access
from gpt2_engine.server.app import create_app, ping
from gpt2_engine.server.limits import Limits

Model = str | os.PathLike[str]  # a hub name, or a path that every node has
BATCH_ROWS = 256  # a few of the engine's batches, so that the last sequences of one rarely run alone


def generate(
    dataset: Dataset,
    model: Model = "gpt2",
    *,
    column: str = "prompt",
    workers: int | tuple[int, int] = 1,
    threads: int = 1,
    gpus: float = 0,
    batch_size: int = BATCH_ROWS,
    settings: Mapping[str, Any] | None = None,
    **options: Unpack[GenerateOptions],
) -> Dataset:
    """Adds `completion`, `completion_ids` and `finish_reason` to each row. With `n`, a row becomes n rows."""
    transform = partial(_generated, column=column, options=options)
    return _staged(dataset, transform, _loader(model, threads, settings), workers, threads, gpus, batch_size)


def score(
    dataset: Dataset,
    model: Model = "gpt2",
    *,
    column: str = "text",
    context_column: str | None = None,
    workers: int | tuple[int, int] = 1,
    threads: int = 1,
    gpus: float = 0,
    batch_size: int = BATCH_ROWS,
    settings: Mapping[str, Any] | None = None,
    bos: bool = False,
    window: int | None = None,
    stride: int | None = None,
) -> Dataset:
    """Adds `logprob`, `scored_tokens`, `perplexity` and `is_greedy` to each row."""
    options = {"bos": bos, "window": window, "stride": stride}
    transform = partial(_scored, column=column, context_column=context_column, options=options)
    return _staged(dataset, transform, _loader(model, threads, settings), workers, threads, gpus, batch_size)


def deployment(
    model: Model = "gpt2",
    *,
    replicas: int = 1,
    threads: int = 1,
    gpus: float = 0,
    settings: Mapping[str, Any] | None = None,
    name: str | None = None,
    access: Access | None = None,
    limits: Limits | None = None,
    **serve_options: Any,
) -> serve.Application:
    """The server's app, for `ray.serve.run`. With no `access`, it answers only at a loopback address."""
    limits = limits or Limits()
    defaults: dict[str, Any] = {
        "name": "gpt2-engine",
        "num_replicas": replicas,
        "ray_actor_options": {"num_cpus": threads, "num_gpus": gpus},
        "max_ongoing_requests": limits.max_queue,  # Serve's default is too low to fill a batch
        "max_queued_requests": limits.max_queue,
    }
    if "autoscaling_config" in serve_options:
        del defaults["num_replicas"]
    app = partial(create_app, name=name, access=access or Access(loopback_only=True), limits=limits)
    replica = serve.deployment(**defaults | serve_options)(serve.ingress()(_Replica))
    application: serve.Application = replica.bind(_loader(model, threads, settings), app)
    return application


class _Replica:
    def __init__(self, load: partial[Engine], app: partial[Any]) -> None:
        self._engine, self._app = load(), app

    def __serve_build_asgi_app__(self) -> Any:
        return self._app(self._engine)

    async def check_health(self) -> None:
        await ping(self._engine)


class _Stage:
    def __init__(self, load: partial[Engine], transform: partial[pa.Table]) -> None:
        self._engine, self._transform = load(), transform

    def __call__(self, batch: pa.Table) -> pa.Table:
        return self._transform(self._engine, batch)


def _loader(model: Model, threads: int, settings: Mapping[str, Any] | None) -> partial[Engine]:
    """Workers have their own working folder, and must use only the cores that Ray has given them."""
    location = os.path.abspath(model) if os.path.exists(model) else model
    return partial(
        Engine.from_pretrained, location, threads=whole_number("threads", threads, 1), **settings or {}
    )


def _staged(
    dataset: Dataset,
    transform: partial[pa.Table],
    load: partial[Engine],
    workers: int | tuple[int, int],
    threads: int,
    gpus: float,
    batch_size: int,
) -> Dataset:
    least, most = workers if isinstance(workers, tuple) else (workers, workers)
    return dataset.map_batches(
        _Stage,
        fn_constructor_args=(load, transform),
        compute=ActorPoolStrategy(min_size=least, max_size=most),
        batch_size=batch_size,
        batch_format="pyarrow",
        num_cpus=threads,
        num_gpus=gpus,
    )


def _generated(engine: Engine, batch: pa.Table, column: str, options: GenerateOptions) -> pa.Table:
    results = engine.generate(_prompts(batch, column), **options)
    if (n := options.get("n") or 1) > 1:
        results = [sample for samples in results for sample in samples]
        batch = batch.take(pa.array([at // n for at in range(len(results))], pa.int64()))
        batch = _extended(batch, sample=pa.array([at % n for at in range(len(results))], pa.int32()))
    for field in ("logprobs", "prompt_logprobs"):
        if options.get(field) is not None:
            rows = [[entry.logprob for entry in getattr(result, field)] for result in results]
            batch = _extended(batch, **{field: pa.array(rows, pa.list_(pa.float32()))})
    return _extended(
        batch,
        completion=pa.array([result.text for result in results], pa.string()),
        completion_ids=pa.array([result.token_ids for result in results], pa.list_(pa.int32())),
        finish_reason=pa.array([result.finish_reason for result in results], pa.string()),
    )


def _scored(
    engine: Engine, batch: pa.Table, column: str, context_column: str | None, options: dict[str, Any]
) -> pa.Table:
    contexts = None if context_column is None else _prompts(batch, context_column)
    scores = engine.score(_prompts(batch, column), contexts, **options)
    return _extended(
        batch,
        logprob=pa.array([score.total for score in scores], pa.float64()),
        scored_tokens=pa.array([score.count for score in scores], pa.int64()),
        perplexity=pa.array([score.perplexity for score in scores], pa.float64()),
        is_greedy=pa.array([score.is_greedy for score in scores], pa.bool_()),
    )


def _prompts(batch: pa.Table, column: str) -> list[Any]:
    if column not in batch.column_names:
        raise ValueError(f"the data set has no column {column!r}, only {batch.column_names}")
    values = batch[column]
    if values.null_count:
        raise ValueError(f"the column {column!r} has nulls; filter those rows out, or fill them")
    if pa.types.is_integer(values.type):  # the engine would take the whole batch for one prompt
        raise TypeError(f"the column {column!r} holds integers, but a prompt is a string or a list of ids")
    return list(values.to_pylist())


def _extended(batch: pa.Table, **columns: pa.Array) -> pa.Table:
    for name, values in columns.items():
        if name in batch.column_names:
            raise ValueError(f"the data set already has a column {name!r}; rename or drop it first")
        batch = batch.append_column(name, values)
    return batch
