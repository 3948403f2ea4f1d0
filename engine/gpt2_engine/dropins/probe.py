"""Weights do not tell what a class does with them, so a drop-in is tried against its original once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpt2_engine.dropins.core import Core

# Relative errors, far above each format's own: they catch another architecture, not rounding.
TOLERANCES = {"fp32": 1e-3, "half": 2e-2, "int8": 0.5}
TOLERANCE_OF_16_BIT_ORIGINALS = 0.5


def refuse_hooks(model: torch.nn.Module) -> None:
    for name, module in model.named_modules():
        # transformers leaves hooks of its own behind once hidden states have been asked for.
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        if any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks):
            raise NotImplementedError(
                f"{name or 'the model'} has a forward hook, which the engine cannot call; remove it first"
            )


def probe(core: Core, drop_in: Any, run: Callable[[Any, Tensor], Tensor]) -> None:
    """`run(model, ids)` gives the output to compare."""
    original, config = core.original(), core.engine.config
    rows, time = 8, min(4, config.n_positions)  # a classifier may give only one number for a row
    ids = (torch.arange(rows * time, device=core.device) * 37 + 11).view(rows, time) % config.vocab_size
    with torch.no_grad():
        expected, actual = run(original, ids).float(), run(drop_in, ids).float()
    tolerance = TOLERANCES[core.engine.precision]
    if core.dtype.itemsize < 4 or torch.is_autocast_enabled(core.device.type):
        tolerance = TOLERANCE_OF_16_BIT_ORIGINALS
    elif torch.get_float32_matmul_precision() != "highest":
        tolerance = max(tolerance, TOLERANCES["half"])
    if expected.shape != actual.shape or not (expected - actual).norm() <= tolerance * expected.norm():
        core.engine.close()
        raise ValueError(
            f"this {type(original).__name__} computes something other than GPT-2 does with its weights; "
            "accelerate an unmodified class, or keep using this one as it is"
        )
