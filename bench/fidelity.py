"""How far an engine's next-token distributions are from those of transformers (fp32, eager attention)."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bench.cache import cached, digest
from bench.peers.runner import Logits, Runner

_WINDOWS = 2


@dataclass(frozen=True)
class Oracle:
    windows: list[list[int]]
    path: Path  # their logits, [windows, tokens, vocab]

    @classmethod
    def prepare(cls, model: str, ids: list[int], window: int, threads: int) -> "Oracle":
        if len(ids) < _WINDOWS * window:
            raise ValueError(
                f"fidelity needs a text of {_WINDOWS * window} tokens, and this one has {len(ids)}"
            )
        windows = [ids[i * window : (i + 1) * window] for i in range(_WINDOWS)]

        def save(path: Path) -> None:
            from bench.peers.huggingface import Transformers

            runner = Transformers(model, threads, attention="eager")
            np.save(path, np.stack([runner.logits(tokens) for tokens in windows]))

        return cls(windows, cached(model, f"oracle-{digest(windows)}.npy", save))

    def compare(self, runner: Runner) -> dict[str, float]:
        """Mean KL(oracle || runner) in nats, and the share of positions with the same top token."""
        divergences, agreements = [], []
        for tokens, logits in zip(self.windows, np.load(self.path, mmap_mode="r"), strict=True):
            for expected, actual in zip(logits, runner.logits(tokens), strict=True):
                log_p, log_q = _log_softmax(expected), _log_softmax(actual)
                divergences.append(np.sum(np.exp(log_p) * (log_p - log_q)))
                agreements.append(expected.argmax() == actual.argmax())
        return {"kl": float(np.mean(divergences)), "top1": float(np.mean(agreements))}


def _log_softmax(row: Logits) -> NDArray[np.float64]:
    shifted = np.array(row, dtype=np.float64)  # an exact engine's KL is below fp32's rounding error
    shifted -= shifted.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted
