"""The benchmark workloads, shared by `gpt2-engine bench` and the race against other engines."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

TEXT = files("gpt2_engine").joinpath("prose.txt").read_text(encoding="utf-8")

_TOP_K = 40
# 32 lengths spread evenly from 8 to 63. The stride is coprime with 32, so no engine gets them sorted.
_BATCH_LENGTHS = [8 + (13 * i % 32) * 55 // 31 for i in range(32)]


@dataclass(frozen=True)
class Workload:
    """One call to an engine. End tokens are ignored, so every prompt gets exactly `new_tokens`."""

    name: str
    prompts: list[list[int]]
    new_tokens: int  # 0 scores the prompts instead
    top_k: int | None  # sampled at temperature 1; None is greedy

    @property
    def tokens(self) -> int:
        """What tokens/s counts: the new tokens, or the prompts' when no decode step follows the prefill."""
        if self.new_tokens <= 1:
            return sum(map(len, self.prompts))
        return len(self.prompts) * self.new_tokens


def workloads(ids: Sequence[int], window: int) -> dict[str, Workload]:
    """The workloads by name, cut from the token ids of a text and clipped to fit `window` positions."""

    def cut(name: str, lengths: list[int], new_tokens: int, top_k: int | None) -> Workload:
        new_tokens = min(new_tokens, window // 2)
        prompts, end = [], 0
        for length in lengths:
            start, end = end, end + min(length, window - new_tokens)
            prompts.append(list(ids[start:end]))
        if end > len(ids):
            raise ValueError(f"the {name} workload needs a text of {end} tokens, and this one has {len(ids)}")
        return Workload(name, prompts, new_tokens, top_k)

    table = [
        cut("sampled", [32], 128, _TOP_K),
        cut("greedy", [32], 128, None),
        cut("prefill", [896], 1, None),
        cut("batch", _BATCH_LENGTHS, 64, _TOP_K),
        cut("long", [900], 100, _TOP_K),
        cut("score", [1024] * 2, 0, None),
        cut("sentences", [8 + 7 * i % 24 for i in range(96)], 0, None),
    ]
    return {workload.name: workload for workload in table}
