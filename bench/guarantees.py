"""Measures each precision against transformers on full windows of a text: `python -m bench.guarantees`."""

import argparse
import math
from pathlib import Path

import torch

from bench.peers.huggingface import Transformers
from bench.report import table
from gpt2_engine import Engine
from gpt2_engine.backends.seam import Precision
from gpt2_engine.workloads import TEXT

PRECISIONS: tuple[Precision, ...] = ("fp32", "half", "int8")


def compare(expected: torch.Tensor, actual: torch.Tensor, ids: list[int]) -> torch.Tensor:
    """Per token: logit error, log-probability error, KL, same top token, and the gain in log-probability."""
    rows = []
    for p, q, token in zip(expected, actual, ids[1:], strict=False):
        log_p, log_q = p.double().log_softmax(0), q.double().log_softmax(0)
        gain = log_q - log_p
        figures = (
            (p - q).abs().max(),
            gain.abs().max(),
            -log_p.exp() @ gain,
            p.argmax() == q.argmax(),
            gain[token],
        )
        rows.append([float(figure) for figure in figures])
    return torch.tensor(rows, dtype=torch.float64)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.guarantees", description=__doc__)
    parser.add_argument("models", nargs="*", default=["distilgpt2", "gpt2", "gpt2-medium"])
    parser.add_argument("--text", type=Path, help="default: the package's prose, which fills two windows")
    parser.add_argument("--windows", type=int, default=5, help="at most (default: %(default)s)")
    args = parser.parse_args()
    text = args.text.read_text(encoding="utf-8") if args.text else TEXT

    rows = []
    for model in args.models:
        engines = [Engine.from_pretrained(model, precision=precision) for precision in PRECISIONS]
        oracle = Transformers(model, engines[0].threads, attention="eager")
        ids, size = engines[0].vocabulary.ids(text), engines[0].config.n_positions
        windows = [ids[at : at + size] for at in range(0, len(ids) - size + 1, size)][: args.windows]
        parts: list[list[torch.Tensor]] = [[] for _ in engines]
        for window in windows:
            expected = torch.from_numpy(oracle.logits(window))
            for engine, own in zip(engines, parts, strict=True):
                own.append(compare(expected, engine.logits(window), window))
        for precision, own in zip(PRECISIONS, parts, strict=True):
            logit, logprob, kl, same, gain = torch.cat(own).T
            errors = [f"{figure:.1e}" for figure in (logit.max(), logprob.max(), kl.mean())]
            shares = [f"{same.mean():.2%}", f"{math.expm1(-gain.mean()):+.3%}"]
            rows.append([model, precision, str(len(kl)), *errors, *shares])
    header = [
        "model",
        "precision",
        "tokens",
        "logit error",
        "log-prob error",
        "mean KL",
        "same top",
        "perplexity",
    ]
    print(table(header, rows, text_columns=2))


if __name__ == "__main__":
    main()
