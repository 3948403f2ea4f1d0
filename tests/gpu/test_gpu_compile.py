"""Compiles, with no GPU, exactly the kernels that the backend and the public functions would launch."""

import re
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from gpt2_engine.backends.gpu import HEAD_ROWS, MAX_ROWS, TritonBackend, rung
from gpt2_engine.backends.seam import EDIT, Query, Span, Want
from gpt2_engine.weights import Config, Dense, Matrix, Weights
from gpt2_kernels import on_gpu
from gpt2_kernels.gpu.launch import INTERPRETED, Launcher

pytestmark = pytest.mark.skipif(INTERPRETED, reason="TRITON_INTERPRET is set")

VOCAB = 50257
SHARED_MEMORY = 99 * 1024  # the least that a program may have on any card from Ampere on


def blank_weights(width):
    def dense(depth, columns, normalised):
        matrix = Matrix(depth, columns, 256, lambda _, count: np.zeros((count, depth), np.float32).T)
        return Dense(matrix, np.zeros(columns, np.float32), *np.ones((2, depth), np.float32), normalised)

    sizes = [(1, 3, True), (1, 1, False), (1, 4, True), (4, 1, False)]
    body = [dense(depth * width, columns * width, normalised) for depth, columns, normalised in sizes]
    head, config = dense(width, VOCAB, True), Config(VOCAB, 1024, width, 4 * width, 1, width // 64)
    return Weights(config, head.matrix, np.zeros((1024, width), np.float32), body, head)


@pytest.fixture
def compiled(monkeypatch):
    """Launches compile for both architectures instead of running. Holds the results by hash."""
    kernels = {}

    def compile_only(self, kernel, grid, *arguments, **constants):
        for architecture in (80, 90):
            target = GPUTarget("cuda", architecture, 32)
            card = SimpleNamespace(
                get_current_device=lambda target=target: target,
                get_current_target=lambda target=target: target,
                get_current_stream=lambda _: 0,
            )
            monkeypatch.setattr(triton.runtime.driver, "_active", card)
            options = Launcher(overlap=architecture == 90 and self is not on_gpu.LAUNCH).options()
            binary = kernel.warmup(*arguments, grid=grid, **options, **constants)
            kernels[binary.hash] = binary

    monkeypatch.setattr(Launcher, "__call__", compile_only)
    return kernels


def assert_fit(kernels, folder):
    """Spilled registers live on the stack, so a kernel with no stack has none."""
    spills = []
    for kernel in kernels:
        path = folder / "kernel.cubin"
        path.write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
        label = kernel.name, kernel.metadata.target, kernel.src.constants
        if stack := int(re.search(r"STACK:(\d+)", usage)[1]):
            spills.append(f"{stack} bytes in {label}")
        assert kernel.metadata.shared <= SHARED_MEMORY, label
        assert kernel.asm["ptx"].count("griddepcontrol.wait") == kernel.metadata.launch_pdl, label
    assert not spills, "\n".join(spills)


@pytest.mark.parametrize("precision", ["fp32", "half"])
def test_the_backends_kernels_spill_nothing_at_the_four_widths(compiled, tmp_path, precision):
    edits, noise = np.zeros(1, EDIT), np.zeros(VOCAB, np.float32)
    for width in (768, 1024, 1280, 1600):
        backend = TritonBackend(blank_weights(width), torch.device("cpu"), precision, 2**20)
        for rows in sorted(set(map(rung, range(1, MAX_ROWS + 1)))):
            backend.step([Span([0] * rows, 0, [0], 1, Want.HIDDEN)])
            if rows <= HEAD_ROWS:
                backend.decode([Span([0], 0, [0], 1, queries=[Query()])] * rows, 1)
        for query in (Query(0, 0), Query(edits=edits), Query(noise=noise), Query(edits=edits, noise=noise)):
            backend.step([Span([0], 0, [0], 1, queries=[query])])

    names = {"_embed", "_standardise", "_few_rows", "_tiles", "_prefill", "_decode", "_choose", "_describe"}
    assert {kernel.name for kernel in compiled.values()} == names
    assert_fit(compiled.values(), tmp_path)
    for kernel in compiled.values():
        if kernel.metadata.launch_pdl:  # only weights may be read early, and nothing written
            early = kernel.asm["ptx"].split("griddepcontrol.wait")[0]
            assert bool(re.search(r"ld\.global|cp\.async", early)) == (kernel.name == "_few_rows")
            assert "st.global" not in early


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_public_functions_spill_nothing(compiled, tmp_path, dtype):
    on_gpu.causal_attention(*torch.empty(3, 2, 12, 100, 64, dtype=dtype))
    for rows in (1, 16, 256, 4096):
        shapes = (rows, 768), (3072, 768), (3072,), (768, 3072), (768,)
        on_gpu.gelu_mlp(*(torch.empty(shape, dtype=dtype) for shape in shapes))
    assert {kernel.name for kernel in compiled.values()} == {"_prefill", "_few_rows", "_tiles"}
    assert_fit(compiled.values(), tmp_path)
