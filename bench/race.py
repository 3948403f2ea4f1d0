"""Race this engine against the others that run GPT-2 on a CPU: `python -m bench.race`."""

import argparse
import os
import platform
import re
import sys
from collections.abc import Collection
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from bench.fidelity import Oracle
from bench.peers import ENTRANTS
from bench.report import report
from bench.results import Results
from bench.rounds import Race
from gpt2_engine.workloads import TEXT, workloads


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    try:
        engines = _select(args.engines, [entrant.name for entrant in ENTRANTS], "engine")
        text = args.text.read_text(encoding="utf-8") if args.text else TEXT
        ids, window = encode(args.model, text)
        loads = workloads(ids, window)
        loads["greedy-unaided"] = replace(loads["greedy"], name="greedy-unaided")  # peers get no lookup
        names = _select(args.workloads, loads, "workload")
        if args.chart and "sampled" not in names:
            raise ValueError("--chart draws the sampled workload, which --workloads leaves out")
        oracle = Oracle.prepare(args.model, ids, window, args.threads) if args.fidelity else None
    except (OSError, ValueError) as error:
        parser.error(str(error))

    results = Results(
        args.model, args.text.name if args.text else "default", processor(), args.threads, names
    )
    Race(results, loads, oracle).run(
        [entrant for entrant in ENTRANTS if entrant.name in engines], args.rounds
    )
    print(report(results))
    if args.json:
        results.save(args.json)
    if args.chart and results.rows:
        from bench.chart import draw

        draw(results, args.chart)
    return 1 if results.failed else 0


def _parser() -> argparse.ArgumentParser:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser = argparse.ArgumentParser(
        prog="python -m bench.race",
        description="Time this engine and its peers on the same prompts, in turns, a process each.",
        epilog=f"Engines: {', '.join(entrant.name for entrant in ENTRANTS)}.",
    )
    add = parser.add_argument
    add("--model", default="gpt2", help="hub name or folder (default: gpt2)")
    add("--text", type=Path, metavar="FILE", help="source of the prompts (default: the package's prose)")
    add("--threads", type=positive, default=cores, help="for every engine (default: %(default)s)")
    add("--rounds", type=positive, default=3, help="peers far behind run fewer (default: %(default)s)")
    add(
        "--workloads",
        default="*",
        metavar="A,B",
        help="of sampled, greedy, greedy-unaided, prefill, batch, long, score, sentences (default: all)",
    )
    add("--engines", default="*", metavar="A,B", help="names, or patterns such as 'llama-*' (default: all)")
    add("--no-fidelity", dest="fidelity", action="store_false", help="skip the comparison with transformers")
    add("--json", type=_output, metavar="FILE", help="save every round's figures")
    add("--chart", type=_output, metavar="FILE", help="draw the sampled workload, as .svg or .png")
    return parser


def positive(value: str) -> int:
    if not value.isdecimal() or int(value) < 1:
        raise argparse.ArgumentTypeError(f"{value!r} is not a positive whole number")
    return int(value)


def _output(value: str) -> Path:
    path = Path(value)
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {path.parent}")
    return path


def _select(patterns: str, known: Collection[str], kind: str) -> list[str]:
    chosen: set[str] = set()
    for pattern in patterns.split(","):
        matches = {name for name in known if fnmatchcase(name, pattern.strip())}
        if not matches:
            raise ValueError(f"no {kind} matches {pattern!r}; choose from {', '.join(known)}")
        chosen |= matches
    return [name for name in known if name in chosen]


def encode(model: str, text: str) -> tuple[list[int], int]:
    """The text's token ids, and the model's window."""
    import transformers  # every worker imports this module, and most must stay free of torch

    hub: Any = transformers
    ids = hub.AutoTokenizer.from_pretrained(model).encode(text, add_special_tokens=False, verbose=False)
    return ids, hub.AutoConfig.from_pretrained(model).n_positions


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"^model name\s*: (.+)$", info.read_text(), re.MULTILINE) if info.exists() else None
    return found[1] if found else platform.machine()


if __name__ == "__main__":
    sys.exit(main())
