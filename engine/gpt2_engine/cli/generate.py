"""`gpt2-engine generate`"""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from gpt2_engine.cli import flags
from gpt2_engine.cli.inputs import Entry, open_text, read_entries, read_whole
from gpt2_engine.cli.terminal import note, one_line, progress, write, write_json
from gpt2_engine.options import GenerateOptions
from gpt2_engine.results import Chunk


def _decoding(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Decoding")


def generate(
    context: Context,
    prompt: Annotated[str | None, Argument(help="The text to continue; by default stdin.")] = None,
    file: flags.File = None,
    jsonl: flags.Jsonl = False,
    json: flags.Json = False,
    max_new_tokens: Annotated[int, _decoding("The most tokens to add.")] = 64,
    temperature: Annotated[float | None, _decoding("0 is greedy, the default without a filter.")] = None,
    top_k: Annotated[int | None, _decoding("Sample among the k likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, _decoding("Sample among the likeliest with this much probability.")
    ] = None,
    min_p: Annotated[float | None, _decoding("Drop tokens under this share of the likeliest.")] = None,
    repetition_penalty: Annotated[float | None, _decoding("Above 1 discourages tokens seen so far.")] = None,
    presence_penalty: Annotated[float | None, _decoding("Subtracted for tokens generated so far.")] = None,
    frequency_penalty: Annotated[float | None, _decoding("Subtracted for each time generated.")] = None,
    no_repeat_ngram_size: Annotated[int | None, _decoding("No run of this many tokens comes twice.")] = None,
    logit_bias: Annotated[list[str] | None, _decoding("ID=BIAS; may be repeated.")] = None,
    min_new_tokens: Annotated[int | None, _decoding("No end token comes before this many.")] = None,
    stop: Annotated[list[str] | None, _decoding("End before this string; may be repeated.")] = None,
    stop_token_ids: Annotated[list[int] | None, _decoding("End at this id; may be repeated.")] = None,
    ignore_eos: Annotated[bool, _decoding("Go on past the end token.", "--ignore-eos")] = False,
    n: Annotated[int, _decoding("Samples for each prompt.", "--n", "-n")] = 1,
    seed: Annotated[int | None, _decoding("Makes sampling repeatable.")] = None,
    logprobs: Annotated[int | None, _decoding("With --json, report this many alternatives.")] = None,
    overflow: Annotated[str, _decoding("Past the window: slide, shift or error.")] = "slide",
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
) -> None:
    """Continue a prompt, or each prompt in a file."""
    if logprobs is not None and not json:
        raise ValueError("--logprobs shows only in JSON; add --json")
    options = {name: context.params.get(name) for name in GenerateOptions.__annotations__}
    options["logit_bias"] = dict(map(_bias, logit_bias or []))
    entries = _entries(prompt, file, jsonl)
    engine = flags.load_engine(context.params)
    job = engine.prepare([entry.text for entry in entries], options)
    live = file is None and n == 1 and not json
    chunks = engine.client.run(job.requests(), streaming=live)

    began, made = time.perf_counter(), 0
    if live:
        for chunk in chunks:
            write(chunk.text + "\n" * bool(chunk.finish_reason))
            made += len(chunk.token_ids)
    else:
        with progress("Generating", len(entries) * n) as show:
            for chunk in _in_order(chunks):
                if json:
                    write_json(_record(chunk, entries[chunk.index // n], chunk.index % n))
                else:
                    write(one_line(chunk.text or "") + "\n")
                made += len(chunk.token_ids)
                show(chunk.index + 1)
    seconds = time.perf_counter() - began
    note(f"{made} tokens in {seconds:.2f} s: {made / seconds:.0f} tokens/s")


def _bias(flag: str) -> tuple[int, float]:
    token, _, bias = flag.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise ValueError(f"--logit-bias takes ID=BIAS, such as 50256=-100, not {flag!r}") from None


def _entries(prompt: str | None, path: Path | None, jsonl: bool) -> list[Entry]:
    if path is None:
        return [Entry(1, read_whole(Path("-")) if prompt is None else prompt)]
    if prompt is not None:
        raise ValueError("there is both a prompt and --file; give one")
    with open_text(path) as file:
        entries = list(read_entries(path, file, jsonl))
    for entry in entries:
        if entry.problem:
            raise ValueError(f"{path}, line {entry.line}: {entry.problem}")
    return entries


def _in_order(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    early, due = {}, 0
    for chunk in chunks:
        early[chunk.index] = chunk
        while due in early:
            yield early.pop(due)
            due += 1


def _record(chunk: Chunk, entry: Entry, sample: int) -> dict[str, Any]:
    record = {"line": entry.line, "sample": sample, "prompt": entry.text, "text": chunk.text}
    record |= {"token_ids": chunk.token_ids, "finish_reason": chunk.finish_reason}
    if chunk.logprobs is not None:
        record["logprobs"] = [token._asdict() for token in chunk.logprobs]
    return record
