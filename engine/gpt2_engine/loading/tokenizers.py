"""Finds a model's tokenizer, or adopts the caller's."""

import os
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from gpt2_engine.loading import hub
from gpt2_engine.loading.tensors import FETCH_AGAIN, CheckpointError


def load_tokenizer(given: Any, folder: Path | None) -> Tokenizer | None:
    """`given` is a hub name, a folder, a tokenizer.json, or a tokenizer of `tokenizers` or transformers."""
    if given is None:
        return _open(folder) if folder and hub.has_tokenizer(folder) else None
    if isinstance(given, str | os.PathLike):
        return _open(hub.locate(given, weights=False))
    inner = getattr(given, "backend_tokenizer", given)
    if not isinstance(inner, Tokenizer):
        raise TypeError(f"tokenizer must be a name, a path or a fast tokenizer, not a {type(given).__name__}")
    return _plain(Tokenizer.from_str(inner.to_str()))


def _open(path: Path) -> Tokenizer:
    file = path / "tokenizer.json" if path.is_dir() else path
    if path.is_dir() and not hub.has_tokenizer(path):
        raise CheckpointError(f"{path} has none of {', '.join(hub.VOCABULARIES)}; name another tokenizer")
    try:
        if file.is_file():
            return _plain(Tokenizer.from_file(str(file)))
        from transformers import AutoTokenizer  # slow to import, but it knows the older formats

        return _plain(AutoTokenizer.from_pretrained(path, trust_remote_code=False).backend_tokenizer)
    except Exception as error:  # `tokenizers` raises plain Exception
        reason = " ".join(str(error).split())[:200]
        raise CheckpointError(
            f"the tokenizer in {path} cannot be read ({reason}); {FETCH_AGAIN}, or name another"
        ) from error


def _plain(tokenizer: Tokenizer) -> Tokenizer:
    """Settings left over from training would cut or pad prompts, or trim spaces off offsets."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.post_processor = None
    return tokenizer
