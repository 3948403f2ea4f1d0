"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from gpt2_engine.engine import Engine

PANEL = "Model"
Model = Annotated[
    str, Option("--model", "-m", help="Hub name, folder or checkpoint file.", rich_help_panel=PANEL)
]
Revision = Annotated[str | None, Option(help="Branch, tag or commit on the hub.", rich_help_panel=PANEL)]
Tokenizer = Annotated[str | None, Option(help="Name or path, if not the model's own.", rich_help_panel=PANEL)]
NHead = Annotated[int | None, Option(help="Attention heads of a bare state dict.", rich_help_panel=PANEL)]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:1, ...", rich_help_panel=PANEL)]
Precision = Annotated[str, Option(help="fp32, half or int8.", rich_help_panel=PANEL)]
Threads = Annotated[int | None, Option(help="By default every usable core.", rich_help_panel=PANEL)]
Speculate = Annotated[bool, Option(help="Changes speed only.", rich_help_panel=PANEL)]
PrefixCache = Annotated[bool, Option(help="Changes speed only.", rich_help_panel=PANEL)]
CacheMemory = Annotated[int | None, Option(help="Bytes for the KV cache.", rich_help_panel=PANEL)]
File = Annotated[
    Path | None, Option("--file", "-f", help="One text to a line, or .jsonl, .json or .csv; - is stdin.")
]
Jsonl = Annotated[bool, Option("--jsonl", help="Read --file as JSON Lines, whatever its name.")]
Json = Annotated[bool, Option("--json", help="Write JSON, one object to a line.")]

SETTINGS = (
    *("revision", "tokenizer", "n_head", "device", "precision"),
    *("threads", "speculate", "prefix_cache", "cache_memory"),
)


def load_engine(flags: dict[str, Any]) -> Engine:
    """The engine that a command's flags describe; `flags` is its `context.params`."""
    return Engine.from_pretrained(flags["model"], **{name: flags[name] for name in SETTINGS if name in flags})
