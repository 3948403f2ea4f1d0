"""Reads the texts that users bring: whole files, or one text to a line or row."""

import csv
import io
import json
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any, TextIO

from gpt2_engine.prompts import check_text

UNDECODED = re.compile("[\x00\udc80-\udcff]")  # NUL is how UTF-16 looks
SAVE_AS_UTF8 = "not UTF-8 text; save it as UTF-8"
TEXT_FIELDS = ("text", "prompt")


@dataclass
class Entry:
    line: int
    text: str = ""
    context: str | None = None
    problem: str | None = None


def open_text(path: Path) -> TextIO:
    """`-` is stdin."""
    raw = sys.stdin.buffer if str(path) == "-" else path.open("rb")
    return io.TextIOWrapper(raw, encoding="utf-8-sig", errors="surrogateescape")


def read_whole(path: Path) -> str:
    """The text without the newline that ends its last line."""
    if str(path) == "-" and sys.stdin.isatty():
        raise ValueError("there is no text; give it as an argument, on stdin or with --file")
    with open_text(path) as file:
        return _decoded(file.read(), "stdin" if str(path) == "-" else str(path)).removesuffix("\n")


def _decoded(text: str, origin: str) -> str:
    if bad := UNDECODED.search(text):
        line = text.count("\n", 0, bad.start()) + 1
        raise ValueError(f"{origin}, line {line}: {SAVE_AS_UTF8}")
    return text


def read_entries(path: Path, file: TextIO, jsonl: bool) -> Iterator[Entry]:
    """JSON, a table or plain lines, as the file's name says. Blank lines are passed over."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        yield from _rows(path, file)
        return
    started = False
    for number, line in enumerate(file, 1):
        if UNDECODED.search(line):
            if "\x00" in line:  # then no other line can be trusted either
                raise ValueError(f"{path}, line {number}: {SAVE_AS_UTF8}")
            yield Entry(number, problem=SAVE_AS_UTF8)
        elif not line.strip():
            continue
        elif suffix == ".json" and line.lstrip().startswith("[") and not started:
            yield from _items(path, "\n" * (number - 1) + line + file.read())
        elif jsonl or suffix in (".jsonl", ".ndjson", ".json"):
            try:
                yield _entry(number, json.loads(line))
            except (ValueError, RecursionError) as error:
                yield Entry(number, problem=f"not one JSON value ({getattr(error, 'msg', 'too large')})")
        else:
            yield Entry(number, line.removesuffix("\n"))
        started = True


def _items(path: Path, text: str) -> Iterator[Entry]:
    """Of a JSON array. Each one's place in it stands for its line."""
    try:
        items = json.loads(_decoded(text, str(path)))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: not a JSON array ({error.msg})") from None
    except RecursionError:
        raise ValueError(f"{path} nests too deeply for a list of texts") from None
    return map(_entry, count(1), items)


def _entry(number: int, record: Any) -> Entry:
    record = record if isinstance(record, Mapping) else {"text": record}
    fields = {key.strip().lower(): value for key, value in record.items()}
    text, context = next((fields[key] for key in TEXT_FIELDS if key in fields), None), fields.get("context")
    if not isinstance(text, str) or not isinstance(context, str | None):
        return Entry(number, problem='needs a string as "text" or "prompt", and as "context" if it has one')
    try:
        return Entry(number, check_text(text, "the text"), context and check_text(context, "the context"))
    except ValueError as error:
        return Entry(number, problem=str(error))


def _rows(path: Path, file: TextIO) -> Iterator[Entry]:
    skipped, first = next(((at, line) for at, line in enumerate(file) if line.strip(",; \t\n")), (0, ""))
    if UNDECODED.search(first):
        raise ValueError(f"{path}, line {skipped + 1}: {SAVE_AS_UTF8}")
    csv.field_size_limit(2**31 - 1)
    for delimiter in ",;\t":
        names = {cell.strip().lower() for cell in next(csv.reader([first], delimiter=delimiter), [])}
        if names.intersection(TEXT_FIELDS):
            break
    else:
        raise ValueError(f"{path} needs a first row that names a column text or prompt")
    reader = csv.reader(chain([first], file), delimiter=delimiter, strict=True)
    header = next(reader)
    number = skipped + 2
    try:
        for cells in reader:
            if any(map(UNDECODED.search, cells)):
                yield Entry(number, problem=SAVE_AS_UTF8)
            elif any(cells[len(header) :]):
                yield Entry(
                    number, problem=f"more cells than the header; quote texts that hold {delimiter!r}"
                )
            elif "".join(cells).strip():
                yield _entry(number, dict(zip(header, cells, strict=False)))
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {number}: {error}; close the quote, and double those inside it"
        ) from None
