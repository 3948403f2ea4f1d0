"""From a row of logits to an answer, in plain NumPy: the rules that every choice kernel follows."""

import numpy as np
from numpy.typing import NDArray

from gpt2_engine.backends.seam import Answer, Query
from gpt2_engine.weights import Floats


def gumbel(key: int, vocab: int) -> NDArray[np.float64]:
    """Standard Gumbel noise for each token, a function of the key and the token's id alone."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):  # SplitMix64's mixer
        key = (key ^ key >> shift) * factor % 2**64

    def scramble(x: NDArray[np.uint32]) -> NDArray[np.uint32]:  # MurmurHash3's mixer
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            x = (x ^ x >> np.uint32(shift)) * np.uint32(factor)
        return x

    bits = scramble(
        scramble(np.arange(vocab, dtype=np.uint32) + np.uint32(key % 2**32)) ^ np.uint32(key >> 32)
    )
    uniform = np.minimum(((bits >> 1) + 0.5) / 2**31, 1 - 2**-24)
    noise: NDArray[np.float64] = -np.log(-np.log1p(-uniform))
    return noise


def answer(logits: Floats, query: Query) -> Answer:
    if not np.isfinite(logits).all():
        return Answer(-1)
    with np.errstate(over="ignore", invalid="ignore"):
        token, lead = (query.token, np.inf) if query.token >= 0 else _winner(_scores(logits, query))
    if query.logprobs < 0:
        return Answer(token, lead=lead)
    logprobs = logits.astype(np.float64) - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    best = np.argsort(-logits, kind="stable")[: query.logprobs] if query.logprobs else np.empty(0, int)
    return Answer(
        token,
        rank=1 + int((logits > logits[token]).sum()),
        logprob=float(logprobs[token]),
        entropy=float(-(np.exp(logprobs) * logprobs).sum()),
        lead=lead,
        alternatives=[(int(other), float(logprobs[other])) for other in best],
    )


def _winner(scores: NDArray[np.floating]) -> tuple[int, float]:
    token = int(scores.argmax())
    top, second = scores[token], np.delete(scores, token).max(initial=-np.inf)
    return token, float(top - second) if top > second else 0.0


def _scores(logits: Floats, query: Query) -> NDArray[np.floating]:
    """On the scale of logits. The highest wins."""
    rule, edits = query.rule, query.edits
    if edits is not None:
        logits = logits.copy()
        biased = logits[edits["token"]] + edits["bias"]
        penalised = np.where(biased < 0, biased * edits["penalty"], biased / edits["penalty"])
        logits[edits["token"]] = np.minimum(
            np.nan_to_num(penalised - edits["cost"], nan=-np.inf, neginf=-np.inf), 3e38
        )
    if rule.temperature == 0 or logits.max() == -np.inf:
        return logits

    # Each filter is a floor under the scores, so tokens that tie with the last one kept are kept too.
    scores = (logits.astype(np.float64) - logits.max()) / rule.temperature
    ordered = np.sort(scores)[::-1]
    if rule.top_k:
        ordered = ordered[ordered >= ordered[rule.top_k - 1]]
    floor = ordered[-1]
    if rule.top_p < 1:
        mass = np.exp(ordered).cumsum()
        floor = ordered[np.searchsorted(mass, rule.top_p * mass[-1])]
    if rule.min_p:
        floor = max(floor, np.log(rule.min_p))
    noise = gumbel(query.key, len(logits)) if query.noise is None else query.noise
    return np.where(scores >= floor, (scores + noise) * rule.temperature, -np.inf)
