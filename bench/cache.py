"""What is slow to make (converted models, the oracle's logits), kept in the user's cache folder."""

import hashlib
import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpt2-engine" / "race"


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def cached(model: str, name: str, make: Callable[[Path], object]) -> Path:
    """The file or folder `name` derived from `model`. If it is missing, `make` writes it to a given path."""
    path = ROOT / _folder_name(model) / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # Renamed into place when complete, so an interrupted run leaves nothing that looks finished.
        with TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch) / name
            make(draft)
            draft.rename(path)
    return path


def run_tool(*command: str | Path) -> None:
    """Run a converter or installer, showing its output only if it fails.

    Converters get their own process because they import torch, whose threads would then live on beside
    the engine being timed.
    """
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"`{' '.join(map(str, command))}` failed:\n{done.stdout[-2000:]}")


def _folder_name(model: str) -> str:
    folder = Path(model).resolve()
    if not folder.is_dir():
        return model.replace("/", "--")
    # A local checkpoint can be retrained in place, so its files' times are part of its name.
    stamps = sorted((str(file), file.stat().st_mtime_ns) for file in folder.iterdir())
    return f"{folder.name}-{digest(stamps)}"
