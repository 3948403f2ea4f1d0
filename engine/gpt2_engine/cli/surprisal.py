"""Scores as units of text (tokens or words), and the three ways to write them."""

import csv
import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from gpt2_engine.cli.terminal import inert, one_line, write, write_json
from gpt2_engine.results import Score

Row = dict[str, Any]

# Backgrounds from the terminal's 256 colours, white to red, for 0 to 20 bits and beyond.
SHADES = (231, 230, 229, 223, 222, 216, 210, 209, 203, 196)
BITS_PER_SHADE = 2.2


def bits(logprob: float | None) -> float | None:
    return None if logprob is None else abs(logprob) / math.log(2)


def tokens(parts: Iterable[Score]) -> Iterator[Row]:
    for part in parts:
        columns = (part.tokens, part.token_ids, part.offsets, part.logprobs, part.ranks, part.entropies)
        for token, token_id, offsets, logprob, rank, entropy in zip(*columns, strict=True):
            start, end = offsets or (0, 0)
            where = {"token": token, "token_id": token_id, "start": start, "end": end}
            yield where | {"logprob": logprob, "surprisal": bits(logprob), "rank": rank, "entropy": entropy}


def words(text: str, parts: Iterable[Score]) -> Iterator[Row]:
    """A word is a run of characters between spaces. It takes in the tokens of the space before it."""

    def word(group: list[Row]) -> Row:
        spanned = text[group[0]["start"] : group[-1]["end"]]
        start = group[0]["start"] + len(spanned) - len(spanned.lstrip() or spanned)
        logprobs = [token["logprob"] for token in group]
        logprob = None if None in logprobs else math.fsum(logprobs)
        where = {"word": text[start : group[-1]["end"]], "start": start, "end": group[-1]["end"]}
        return where | {"tokens": len(group), "logprob": logprob, "surprisal": bits(logprob)}

    group: list[Row] = []
    for token in tokens(parts):
        end = group[-1]["end"] if group else 0
        if 0 < end <= token["start"] and not text[end - 1].isspace() and text[end : end + 1].isspace():
            yield word(group)
            group = []
        group.append(token)
    if group:
        yield word(group)


def write_view(text: str, units: Iterable[Row]) -> None:
    """The text, each unit on a background that reddens with its surprisal."""
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True)
    line, shown = Text(), 0
    for unit in units:
        shade = SHADES[min(int((unit["surprisal"] or 0) / BITS_PER_SHADE), len(SHADES) - 1)]
        style = "dim" if unit["surprisal"] is None else f"color(16) on color({shade})"
        line.append(inert(text[shown : unit["start"]]))
        piece = text[max(shown, unit["start"]) : unit["end"]]
        line.append(inert(piece), style)
        shown = max(shown, unit["end"])
        if piece.endswith("\n"):
            console.print(line, end="")
            line = Text()
    console.print(line)


class Table:
    """Rows as JSON Lines, as CSV, or with tabs between their cells for reading."""

    def __init__(self, form: str) -> None:
        self._form = form
        self._csv = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        self._started = False

    def write(self, row: Row) -> None:
        if self._form == "json":
            return write_json(row)
        for cells in [[*row.values()]] if self._started else [[*row], [*row.values()]]:
            if self._form == "csv":
                self._csv.writerow(map(_csv_cell, cells))
                sys.stdout.flush()
            else:
                write("\t".join(map(_plain_cell, cells)) + "\n")
        self._started = True


def _as_text(cell: str) -> str:
    """A spreadsheet would run such a cell as a formula."""
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _csv_cell(cell: Any) -> Any:
    return _as_text(inert(cell)) if isinstance(cell, str) else cell


def _plain_cell(cell: Any) -> str:
    if isinstance(cell, str):
        return _as_text(one_line(cell))
    return "" if cell is None else f"{cell:.3f}" if isinstance(cell, float) else str(cell)
