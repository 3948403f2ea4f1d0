"""Finds a model's files: on disk, in the Hugging Face cache, or else on the hub."""

from fnmatch import fnmatch
from os import PathLike
from pathlib import Path

from gpt2_engine.loading.tensors import CheckpointError, shards_of

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "spiece.model", "tokenizer.model")
SMALL_FILES = (*VOCABULARIES, "*config.json", "merges.txt", "special_tokens_map.json", "added_tokens.json")


def weight_file(folder: Path) -> Path | None:
    return next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARIES)


def has_weights(folder: Path) -> bool:
    file = weight_file(folder)
    return (
        file is not None
        and (folder / "config.json").is_file()
        and all(shard.is_file() for shard in shards_of(file))
    )


def locate(name: str | PathLike[str], revision: str | None = None, *, weights: bool = True) -> Path:
    """The folder or file of a model, or else of a tokenizer. The cache goes before the hub."""
    path = Path(name).expanduser()
    if path.exists():
        return path.absolute()
    if not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1 or not name:
        raise CheckpointError(f"there is no file or folder {str(name)!r}; check the path")

    cached = _cached(name, revision)
    usable = has_weights(cached) if weights else has_tokenizer(cached)
    if usable and has_tokenizer(cached):
        return cached
    try:
        return _download(name, revision, weights)
    except Exception as error:  # the hub client's errors have no common base
        if usable:
            return cached
        reason = " ".join(str(error).split())[:200]
        raise CheckpointError(
            f"{name!r} is not a folder or a cached model, and the hub did not supply it ({reason}); "
            "check the name and the connection"
        ) from error


def _cached(name: str, revision: str | None) -> Path:
    """By the cache's documented layout: the client's own look-up takes a tenth of a short run to import."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repository, revision = Path(HF_HUB_CACHE, "models--" + name.replace("/", "--")), revision or "main"
    branch = repository / "refs" / revision
    return repository / "snapshots" / (branch.read_text().strip() if branch.is_file() else revision)


def _download(name: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import list_repo_files, snapshot_download

    files = [file for file in list_repo_files(name, revision=revision) if "/" not in file]
    patterns = list(SMALL_FILES)
    if weights:
        safe = any(file in files for file in WEIGHT_FILES[:2])
        patterns.append("model*.safetensors*" if safe else "pytorch_model*.bin*")
    wanted = [file for file in files if any(fnmatch(file, pattern) for pattern in patterns)]
    return Path(str(snapshot_download(name, revision=revision, allow_patterns=wanted)))
