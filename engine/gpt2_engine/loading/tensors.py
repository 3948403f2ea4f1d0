"""Named tensors from safetensors files, torch files and state dicts, read as fp32 when they are needed."""

import json
import math
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from gpt2_engine.weights import Floats

STORED_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F64": "<f8"}
FETCH_AGAIN = "download or save it again"


class CheckpointError(ValueError):
    """A model or tokenizer cannot be loaded."""


@dataclass(frozen=True)
class Stored:
    name: str
    origin: str
    shape: tuple[int, ...]
    fetch: Callable[[int, int], Floats]

    def rows(self, first: int, count: int) -> Floats:
        values = self.fetch(first, count)
        if not np.isfinite(values).all():
            raise CheckpointError(
                f"{self.origin}: {self.name} holds NaN or infinity; use an earlier checkpoint"
            )
        return values

    def whole(self) -> Floats:
        return self.rows(0, self.shape[0])


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}); {FETCH_AGAIN}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} should hold a JSON object; {FETCH_AGAIN}")
    return value


def shards_of(path: Path) -> list[Path]:
    """The files that an index lists; any other file is its own only shard."""
    if not path.name.endswith(".index.json"):
        return [path]
    files = read_json(path).get("weight_map")
    if not isinstance(files, dict) or not all(
        isinstance(f, str) and Path(f).name == f for f in files.values()
    ):
        raise CheckpointError(f"{path} needs a weight_map of files in its own folder; {FETCH_AGAIN}")
    return [path.with_name(file) for file in sorted(set(files.values()))]


def open_tensors(path: Path) -> tuple[list[Stored], dict[str, Any] | None]:
    """The tensors of a file or an index of shards, and nanoGPT's `model_args` if it has them."""
    tensors: list[Stored] = []
    model_args = None
    for shard in shards_of(path):
        if not shard.is_file():
            raise CheckpointError(f"{path} lists {shard.name}, which is missing; {FETCH_AGAIN}")
        if shard.suffix.lower() == ".safetensors":
            tensors += _open_safetensors(shard)
            continue
        state = _unpickle(shard)
        if isinstance(state.get("model"), Mapping):
            state, model_args = state["model"], state.get("model_args")
        tensors += from_state_dict(state, str(shard))
    return tensors, model_args if isinstance(model_args, dict) else None


def from_state_dict(state: Mapping[str, Any], origin: str) -> list[Stored]:
    import torch

    def fetch(name: str, first: int, count: int) -> Floats:
        tensor = state[name]
        if not tensor.is_floating_point() or tensor.is_meta:
            raise CheckpointError(f"{origin}: {name} has no floating-point data; load the model unquantised")
        values: Floats = tensor.detach()[first : first + count].to("cpu", torch.float32).numpy()
        return values

    for name, tensor in state.items():
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise CheckpointError(f"{origin}: {name!r} is not a tensor; save the model's state_dict() alone")
    return [Stored(name, origin, tuple(tensor.shape), partial(fetch, name)) for name, tensor in state.items()]


def _unpickle(path: Path) -> Mapping[str, Any]:
    import torch

    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle can raise anything
        raise CheckpointError(
            f"{path} is damaged, or holds more than tensors and would have to run code "
            f"({type(error).__name__}); {FETCH_AGAIN} as a plain state_dict()"
        ) from error
    if not isinstance(state, Mapping):
        raise CheckpointError(f"{path} holds a {type(state).__name__}; save the model's state_dict()")
    return state


def _open_safetensors(path: Path) -> list[Stored]:
    # The library checks the file. Its reader keeps every page that it has touched, and has no bf16 for NumPy.
    try:
        with safe_open(path, "numpy"):
            pass
    except SafetensorError as error:
        raise CheckpointError(f"{path} is cut off or damaged ({error}); {FETCH_AGAIN}") from None
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    header.pop("__metadata__", None)

    def fetch(name: str, first: int, count: int) -> Floats:
        kind, row = header[name]["dtype"], header[name]["shape"][1:]
        if kind not in STORED_TYPES:
            raise CheckpointError(f"{path}: {name} is {kind}; save the model in fp32, fp16 or bf16")
        dtype, length = np.dtype(STORED_TYPES[kind]), math.prod(row)
        offset = data_start + header[name]["data_offsets"][0] + first * length * dtype.itemsize
        raw = np.fromfile(path, dtype, count * length, offset=offset).reshape(count, *row)
        if kind == "BF16":
            raw = np.left_shift(raw, 16, dtype=np.uint32).view(np.float32)
        return raw.astype(np.float32, copy=False)

    return [
        Stored(name, str(path), tuple(entry["shape"]), partial(fetch, name)) for name, entry in header.items()
    ]
