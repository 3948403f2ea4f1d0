"""The engines in the race. Each module here holds one library's `Runner`, and only its worker imports it."""

import os
from dataclasses import dataclass, field
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Literal

from bench.peers.runner import Runner

# OpenVINO reports its own import, so this must precede every module here. The exporter inherits it.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

# Mean KL from the fp32 model: rounding noise, what 16-bit weights cost (about 1e-5), and anything worse.
Grade = Literal["exact", "faithful", "lossy"]
GRADES: tuple[Grade, ...] = ("exact", "faithful", "lossy")


@dataclass(frozen=True)
class Library:
    runner: str  # "module.Class" in this package
    distribution: str
    imports: tuple[str, ...]

    def missing(self) -> list[str]:
        return [name for name in self.imports if find_spec(name) is None]

    def version(self) -> str | None:
        try:
            return metadata.version(self.distribution)
        except metadata.PackageNotFoundError:  # importable from a source tree
            return None


OURS = Library("ours.Ours", "gpt2-engine", ("gpt2_engine",))
REFERENCE = Library("reference.Reference", "torch", ("torch", "transformers"))
TRANSFORMERS = Library("huggingface.Transformers", "transformers", ("torch", "transformers"))
CTRANSLATE2 = Library("ct2.CTranslate2", "ctranslate2", ("ctranslate2",))
OPENVINO = Library("ov.OpenVino", "openvino-genai", ("openvino_genai",))
LLAMA_CPP = Library("llama.LlamaCpp", "llama-cpp-python", ("llama_cpp", "gguf"))


@dataclass(frozen=True)
class Entrant:
    """One row of the results: a library in one configuration."""

    name: str  # for --engines
    label: str  # for readers
    grade: Grade
    library: Library
    options: dict[str, object] = field(default_factory=dict)

    @property
    def ours(self) -> bool:
        return self.library is OURS

    def load(self, model: str, threads: int) -> Runner:
        module, name = self.library.runner.split(".")
        runner: Runner = getattr(import_module(f"{__name__}.{module}"), name)(model, threads, **self.options)
        return runner


def _ours(precision: str, grade: Grade) -> list[Entrant]:
    label, options = f"gpt2-engine {precision}", {"precision": precision}
    return [
        Entrant(precision, label, grade, OURS, {**options, "speculate": True}),
        Entrant(
            f"{precision}-plain", f"{label}, no speculation", grade, OURS, {**options, "speculate": False}
        ),
    ]


def _openvino(name: str, label: str, grade: Grade, weights: str, cache: str | None = None) -> Entrant:
    return Entrant(
        f"openvino-{name}", f"OpenVINO {label}", grade, OPENVINO, {"weights": weights, "cache": cache}
    )


# Neighbours take consecutive turns, so each of our rows sits beside its likely rivals and shares their drift.
ENTRANTS = [
    Entrant("reference", "reference module (no cache)", "exact", REFERENCE),
    Entrant("transformers", "transformers", "exact", TRANSFORMERS),
    Entrant("ctranslate2-fp32", "CTranslate2 fp32", "exact", CTRANSLATE2, {"compute_type": "float32"}),
    Entrant("llama-f32", "llama.cpp F32", "exact", LLAMA_CPP, {"weights": "F32"}),
    *_ours("fp32", "exact"),
    _openvino("f32", "f32", "exact", weights="fp32", cache="f32"),
    _openvino("f16", "fp16 weights, f32 hint", "faithful", weights="fp16", cache="f16"),
    *_ours("half", "faithful"),
    Entrant("llama-f16", "llama.cpp F16", "faithful", LLAMA_CPP, {"weights": "F16"}),
    Entrant("llama-q8", "llama.cpp Q8_0", "lossy", LLAMA_CPP, {"weights": "Q8_0"}),
    *_ours("int8", "lossy"),
    _openvino("int8", "int8", "lossy", weights="int8"),
    _openvino("default", "fp16 weights, defaults", "lossy", weights="fp16"),
    Entrant("ctranslate2-int8", "CTranslate2 int8", "lossy", CTRANSLATE2, {"compute_type": "int8"}),
]
