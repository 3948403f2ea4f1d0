"""Export a model for OpenVINO with optimum-intel, which pins its own transformers and so gets a venv."""

import sys
from importlib import metadata
from pathlib import Path

from bench.cache import ROOT, cached, run_tool


def exported(model: str, weights: str) -> Path:
    """The folder of `model` with "fp32", "fp16" or "int8" weights."""

    def export(folder: Path) -> None:
        options = ["--model", model, "--task", "text-generation-with-past", "--weight-format", weights]
        run_tool(_optimum_cli(), "export", "openvino", *options, folder)

    return cached(model, f"openvino-{weights}", export)


def _optimum_cli() -> Path:
    # A venv cannot be renamed into place, so a marker says that it is complete.
    venv = ROOT / "optimum-env"
    complete = venv / "complete"
    if not complete.exists():
        # The same OpenVINO must read the export, and an unpinned torch is several GB of CUDA libraries.
        pins = [f"{name}=={metadata.version(name).partition('+')[0]}" for name in ("torch", "openvino")]
        run_tool(sys.executable, "-m", "venv", venv)
        run_tool(venv / "bin" / "pip", "install", "optimum-intel", "nncf", *pins)
        # Text models do not need torchvision, and PyPI's build breaks transformers beside a CPU-only torch.
        run_tool(venv / "bin" / "pip", "uninstall", "--yes", "torchvision")
        complete.touch()
    return venv / "bin" / "optimum-cli"
