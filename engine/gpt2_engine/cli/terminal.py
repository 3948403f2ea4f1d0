"""Writes to a terminal without letting anyone's text act on it."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def inert(text: str) -> str:
    """Control characters, other than tab and newline, spelt out."""
    return CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return inert(text.replace("\\", "\\\\")).replace("\n", "\\n").replace("\t", "\\t")


def write(text: str) -> None:
    """A pipe or a file gets the text as it is."""
    print(inert(text) if sys.stdout.isatty() else text, end="", flush=True)


def write_json(value: Any) -> None:
    line = json.dumps(value, ensure_ascii=False)
    print(CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", line), flush=True)


def write_facts(facts: dict[str, Any], as_json: bool) -> None:
    """One object, or a table of names and values."""
    if as_json:
        return write_json(facts)
    width = max(map(len, facts))
    for name, value in facts.items():
        if isinstance(value, float):
            value = f"{value:.0f}" if value >= 100 else f"{value:.3g}"
        shown = ", ".join(map(str, value)) if isinstance(value, list | tuple) else value
        write(f"{name.replace('_', ' '):{width}}  {shown}\n")


def note(message: str) -> None:
    print(inert(message.replace("\n", " ")), file=sys.stderr, flush=True)


@contextmanager
def progress(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """A bar on stderr, if that is a terminal. Yields the function that sets how much is done."""
    if not sys.stderr.isatty():
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True, soft_wrap=True)
    with Progress(console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task(description, total=total)
        yield lambda done: bar.update(task, completed=done)
