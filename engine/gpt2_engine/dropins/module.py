"""What every drop-in does as a torch module. Each inherited method that would fail silently is replaced."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from gpt2_engine.dropins.core import Core
from gpt2_engine.engine import Engine

INFERENCE_ONLY = (
    "an accelerated model is for inference only; train the original model, then call accelerate on it again"
)


def refuse_change(what: str) -> NoReturn:
    raise NotImplementedError(
        f"{what} cannot change an accelerated model; change the original, then call accelerate on it again"
    )


class _NoGradient(torch.autograd.Function):
    """Without it, a backward pass would fail obscurely, or silently skip the model."""

    @staticmethod
    def forward(_: Any, anchor: Tensor, boxed: list[Tensor]) -> Tensor:
        return boxed[0].detach()  # an argument that is returned could not be edited in place

    @staticmethod
    def backward(*_: Any) -> NoReturn:
        raise RuntimeError(f"backward: {INFERENCE_ONLY}")


class DropIn(nn.Module):
    """Stands for the submodule at `path` of the core's model."""

    def _attach(self, core: Core, path: str, trainable: bool) -> None:
        self._core, self._path, self._trainable = core, path, trainable
        self._place_anchor()
        self.eval()

    @property
    def engine(self) -> Engine:
        return self._core.engine

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise RuntimeError(f"train(): {INFERENCE_ONLY}")
        return nn.Module.train(self, False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            raise RuntimeError(f"requires_grad_(): {INFERENCE_ONLY}")
        for module in self.modules():
            if isinstance(module, DropIn):
                module._trainable = False
        return self

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        return self._core.original(self._path).state_dict(*arguments, **keywords)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_core" in self.__dict__ and (isinstance(value, nn.Module) or name in ("wte", "wpe")):
            refuse_change(f"setting {name}")
        super().__setattr__(name, value)

    def _load_from_state_dict(self, *_: Any, **__: Any) -> NoReturn:
        refuse_change("load_state_dict")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `cuda`, `half` and the like, this module's or a parent's."""
        moved = fn(self.anchor.detach())
        if moved.dtype != self.anchor.dtype:
            raise NotImplementedError(
                f"an accelerated model cannot be cast to {moved.dtype}; "
                "choose its format with precision='fp32', 'half' or 'int8' when you make it"
            )
        if moved.is_meta:
            raise NotImplementedError("an accelerated model cannot move to meta; engine.close() frees it")
        self._core.move(moved.device)
        self._place_anchor()
        for child in self.children():
            child._apply(fn)
        return self

    def _place_anchor(self) -> None:
        """The only parameter: callers learn the device and dtype from `next(model.parameters())`."""
        empty = torch.empty(0, dtype=self._core.dtype, device=self._core.device)
        self.anchor = nn.Parameter(empty, requires_grad=False)

    def _inner(self, name: str) -> str:
        return f"{self._path}.{name}".lstrip(".")

    def _guarded(self, output: Tensor, given: Tensor) -> Tensor:
        """The output on the input's device. It refuses backward wherever the original's has a gradient."""
        output = output.to(given.device)
        if not torch.is_grad_enabled() or not (self._trainable or given.requires_grad):
            return output
        guarded: Tensor = _NoGradient.apply(torch.empty(0, requires_grad=True), [output])  # type: ignore[no-untyped-call]
        return guarded


def is_trainable(model: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in model.parameters())
