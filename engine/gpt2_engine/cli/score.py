"""`gpt2-engine score`"""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

from gpt2_engine.cli import flags, surprisal
from gpt2_engine.cli.inputs import Entry, open_text, read_entries, read_whole
from gpt2_engine.cli.terminal import note, progress
from gpt2_engine.options import one_of
from gpt2_engine.results import Score, perplexity


@dataclass
class Tally:
    tokens: int = 0
    logprob: float = 0.0


def score(
    invocation: Context,
    text: Annotated[str | None, Argument(help="The text to score; by default stdin.")] = None,
    document: Annotated[Path | None, Option(help="A file to score as one text, of any length.")] = None,
    file: flags.File = None,
    jsonl: flags.Jsonl = False,
    context: Annotated[str | None, Option(help="What comes before each text; it is not scored.")] = None,
    bos: Annotated[bool, Option("--bos", help="Begin with the start token, so the first is scored.")] = False,
    window: Annotated[int | None, Option(help="Tokens seen at once; by default the model's most.")] = None,
    stride: Annotated[int | None, Option(help="Tokens between windows; by default half of one.")] = None,
    per: Annotated[str | None, Option(help="One result per text (the default), token or word.")] = None,
    view: Annotated[bool, Option("--view", help="Show the text coloured by surprisal.")] = False,
    json: flags.Json = False,
    csv: Annotated[bool, Option("--csv", help="Write CSV.")] = False,
    model: flags.Model = "gpt2",
    revision: flags.Revision = None,
    tokenizer: flags.Tokenizer = None,
    n_head: flags.NHead = None,
    device: flags.Device = "auto",
    precision: flags.Precision = "fp32",
    threads: flags.Threads = None,
    cache_memory: flags.CacheMemory = None,
) -> None:
    """Measure perplexity, or the surprisal of each token or word."""
    if sum(source is not None for source in (text, document, file)) > 1:
        raise ValueError("give only one of a text, --document and --file")
    if view + json + csv > 1:
        raise ValueError("give only one of --view, --json and --csv")
    units = ("token", "word") if view else ("text", "token", "word")
    per = one_of("--per", per or units[0], units)
    table = surprisal.Table("json" if json else "csv" if csv else "plain")
    overall, bad_lines = Tally(), 0
    pending: dict[int, Entry] = {}

    with ExitStack() as stack:
        entries: Iterable[Entry]
        if file is None:
            whole = read_whole(document or Path("-")) if text is None else text
            entries, size = [Entry(1, whole)], len(whole)
        else:
            entries = read_entries(file, stack.enter_context(open_text(file)), jsonl)
            size = file.stat().st_size if file.is_file() else 0
        engine = flags.load_engine(invocation.params)
        show = stack.enter_context(progress("Scoring", size or None))
        began, characters = time.perf_counter(), 0

        def pairs() -> Iterator[tuple[str | None, str]]:
            nonlocal bad_lines
            for number, entry in enumerate(entries):
                if entry.problem:
                    note(f"error: {file}, line {entry.line}: {entry.problem}")
                    bad_lines += 1
                    continue
                pending[number - bad_lines] = entry
                yield context if entry.context is None else entry.context, entry.text

        def counted(parts: Iterable[tuple[int, Score]], own: Tally) -> Iterator[Score]:
            for _, part in parts:
                for tally in (own, overall):
                    tally.tokens += part.count
                    tally.logprob += part.total
                if part.offsets and (last := part.offsets[-1]):
                    show(characters + last[1])
                yield part

        for number, parts in groupby(engine.stream_scores(pairs(), bos, window, stride), itemgetter(0)):
            entry, own = pending.pop(number), Tally()
            scores = counted(parts, own)
            rows = surprisal.words(entry.text, scores) if per == "word" else surprisal.tokens(scores)
            if view:
                surprisal.write_view(entry.text, rows)
            elif per != "text":
                for row in rows:
                    table.write({"line": entry.line} | row)
            else:
                for _ in scores:
                    pass
                summary = {"line": entry.line, **vars(own), "perplexity": perplexity(own.logprob, own.tokens)}
                table.write(summary | ({"text": entry.text} if file else {}))
            characters += len(entry.text) + 1

    seconds, result = time.perf_counter() - began, perplexity(overall.logprob, overall.tokens)
    note(
        f"{overall.tokens} tokens in {seconds:.2f} s: {overall.tokens / seconds:.0f} tokens/s"
        + (f", perplexity {result:.3f}" if result else "")
    )
    if bad_lines:
        raise Exit(1)
