"""The `gpt2-engine` command. Results go to stdout; progress, speed and notes go to stderr."""

import logging
import sys

import typer

from gpt2_engine.cli.bench import bench
from gpt2_engine.cli.generate import generate
from gpt2_engine.cli.info import info
from gpt2_engine.cli.score import score
from gpt2_engine.cli.serve import serve
from gpt2_engine.cli.terminal import note

app = typer.Typer(
    name="gpt2-engine",
    help="Fast GPT-2 inference that keeps GPT-2's answers.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (generate, score, serve, bench, info):
    app.command()(command)


def main() -> None:
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        app(prog_name="gpt2-engine")
    except (ValueError, TypeError, OSError, ImportError, MemoryError, FloatingPointError) as error:
        note(f"error: {str(error) or 'out of memory'}")
        sys.exit(1)
