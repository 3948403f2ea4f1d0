"""The choice of device, and the graphs."""

import os
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from gpt2_engine import Engine, backends
from gpt2_engine.backends import gpu_device
from gpt2_engine.backends.gpu import MAX_ROWS, rung
from gpt2_kernels.gpu.launch import INTERPRETED, Launcher
from models import random_ids, tiny_hf

compiling = pytest.mark.skipif(INTERPRETED, reason="TRITON_INTERPRET is set")


@pytest.fixture
def card(monkeypatch):
    """Makes the machine look as if it had an H100."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setattr(backends, "_has_driver", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))


@pytest.fixture
def graphs(device, monkeypatch):
    """Puts CudaDevice on the CPU, with graphs that record launches and their arguments as real ones do."""
    if device.type == "cuda":
        return
    run = Launcher.__call__

    class Graph(list):
        def capture_begin(self, capture_error_mode):
            Launcher.__call__ = lambda *given, **named: self.append(partial(run, *given, **named))

        def capture_end(self):
            Launcher.__call__ = run

        def replay(self):
            for launch in self:
                launch()

    stand_ins = {
        "CUDAGraph": Graph,
        "Stream": lambda _: SimpleNamespace(synchronize=lambda: None),
        "stream": nullcontext,
        "device": nullcontext,
        "get_device_name": lambda _: "a stand-in",
        "get_device_capability": lambda _: (9, 0),
        "mem_get_info": lambda _: (2**20, 2**30),
        "memory_reserved": lambda _: 0,
        "memory_allocated": lambda _: 0,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr("gpt2_engine.backends.gpu.Device", gpu_device.CudaDevice)


def test_replayed_graphs_serve_other_inputs(device, graphs):
    model, options = tiny_hf(n_layer=1, n_embd=16, n_head=1), {"max_new_tokens": 4, "top_p": 0.9, "seed": 0}
    engine = Engine.from_module(model, device=device, backend="triton")
    with engine, Engine.from_module(model, device="cpu") as on_cpu:
        for lengths in ([2, 5, 3, 6], [9, 1, 2]):
            prompts = [random_ids(length, seed=length) for length in lengths]
            assert engine.generate(prompts, **options) == on_cpu.generate(prompts, **options)
        backend = engine.client.backend
        assert backend._device._graphs.keys() == {("step", 16, 4), ("decode", 4)}
        assert backend.block_count * backend.block_bytes <= torch.cuda.mem_get_info(device)[0] / 4


def test_another_process_is_refused(device, graphs, monkeypatch):
    with Engine.from_module(tiny_hf(n_layer=1), device=device, backend="triton") as engine:
        monkeypatch.setattr(gpu_device, "os", SimpleNamespace(getpid=lambda: os.getpid() + 1))
        with pytest.raises(RuntimeError, match=r"does not survive a fork.*'spawn'"):
            engine.generate([1], max_new_tokens=1)


def test_the_ladder_is_short_and_pads_little():
    sizes = range(1, MAX_ROWS + 1)
    assert all(rows <= rung(rows) <= min(MAX_ROWS, 1.25 * rows + 64) for rows in sizes)
    assert len(set(map(rung, sizes))) < 32


@compiling
def test_auto_takes_a_card_only_if_the_kernels_run_on_it(card, monkeypatch):
    assert backends._has_usable_gpu()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert not backends._has_usable_gpu()


def test_auto_runs_int8_on_the_cpu(card, hf_tiny):
    with Engine.from_module(hf_tiny, precision="int8") as engine:
        assert engine.client.backend.description.startswith("C++")


@compiling
def test_triton_on_a_cpu_says_what_it_needs(hf_tiny):
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        Engine.from_module(hf_tiny, device="cpu", backend="triton")


@pytest.mark.skipif(backends._has_driver(), reason="this machine has an NVIDIA driver")
def test_auto_without_a_driver_imports_neither_torch_nor_triton(hf_tiny, tmp_path):
    hf_tiny.save_pretrained(tmp_path)
    script = (
        "import sys, gpt2_engine, gpt2_kernels.machine\n"
        "gpt2_engine.Engine.from_pretrained(sys.argv[1]).generate([1], max_new_tokens=2)\n"
        "print(sorted({'torch', 'triton'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "[]\n"
