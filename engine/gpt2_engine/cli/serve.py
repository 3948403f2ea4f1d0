"""`gpt2-engine serve`."""

from dataclasses import fields
from importlib.util import find_spec
from typing import Annotated, Any

import typer
from typer import Option

from gpt2_engine.cli import flags
from gpt2_engine.server.limits import STREAM_INTERVAL, Limits


def _limit(text: str) -> Any:
    return Option(help=text, rich_help_panel="Limits")


def serve(
    context: typer.Context,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="GPT2_ENGINE_API_KEY", help="Needed for everything but /health.")
    ] = None,
    allow_unauthenticated: Annotated[
        bool, Option("--allow-unauthenticated", help="Listen beyond this machine without a key.")
    ] = False,
    allow_host: Annotated[
        list[str] | None, Option(help="Without a key, a name to accept in Host and Origin. May be repeated.")
    ] = None,
    name: Annotated[str | None, Option(help="What replies call the model. By default --model.")] = None,
    stream_interval: Annotated[
        float, Option(min=0, help="Seconds between a stream's events; 0 sends one for every step.")
    ] = STREAM_INTERVAL,
    model: flags.Model = "gpt2",
    revision: flags.Revision = None,
    tokenizer: flags.Tokenizer = None,
    n_head: flags.NHead = None,
    device: flags.Device = "auto",
    precision: flags.Precision = "fp32",
    threads: flags.Threads = None,
    speculate: flags.Speculate = True,
    prefix_cache: flags.PrefixCache = True,
    cache_memory: flags.CacheMemory = None,
    max_body_bytes: Annotated[int, _limit("The size of a request.")] = Limits.max_body_bytes,
    max_prompts: Annotated[int, _limit("In a request, each counted n times.")] = Limits.max_prompts,
    max_n: Annotated[int, _limit("For n and best_of.")] = Limits.max_n,
    max_stops: Annotated[int, _limit("Stop strings, and stop ids.")] = Limits.max_stops,
    max_stop_length: Annotated[int, _limit("Characters in a stop string.")] = Limits.max_stop_length,
    max_logit_bias: Annotated[int, _limit("Entries in logit_bias.")] = Limits.max_logit_bias,
    max_logprobs: Annotated[int, _limit("Alternatives for a token.")] = Limits.max_logprobs,
    max_request_tokens: Annotated[int, _limit("Prompt and new, all choices.")] = Limits.max_request_tokens,
    max_reply_logprobs: Annotated[int, _limit("Log-probabilities in a reply.")] = Limits.max_reply_logprobs,
    max_queue: Annotated[int, _limit("Requests running or waiting.")] = Limits.max_queue,
    max_queue_bytes: Annotated[int, _limit("The memory that they may take.")] = Limits.max_queue_bytes,
    max_stall_seconds: Annotated[int, _limit("To wait for a silent client.")] = Limits.max_stall_seconds,
) -> None:
    """Serve the model over HTTP, with OpenAI's completions API."""
    if missing := [module for module in ("fastapi", "uvicorn", "prometheus_client") if not find_spec(module)]:
        raise ImportError(f"serve needs {', '.join(missing)}; in a clone, run: pip install '.[serve]'")
    from gpt2_engine.server.access import Access, is_loopback
    from gpt2_engine.server.app import create_app
    from gpt2_engine.server.listening import bind, resolve, run

    # Everything that can be refused is, before the wait for the model.
    limits = Limits(**{field.name: context.params[field.name] for field in fields(Limits)})
    access = Access(api_key, allow_host or ())
    family, address = resolve(host, port)
    if not (is_loopback(address[0]) or api_key or allow_unauthenticated):
        raise ValueError(
            f"other machines can reach --host {host!r}; set --api-key, or pass --allow-unauthenticated"
        )
    with bind(family, address, limits) as listener, flags.load_engine(context.params) as engine:
        app = create_app(engine, name=name, access=access, limits=limits, stream_interval=stream_interval)
        run(app, listener, lambda url: typer.echo(f"Serving {engine!r} at {url}", err=True))
