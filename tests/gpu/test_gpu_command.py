"""The logic of `python -m bench.gpu`, at toy size on the CPU."""

import math
from pathlib import Path

import pytest
import torch

from gpt2_engine.workloads import Workload
from models import random_ids, tiny_hf

TOY = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8, "vocab_size": 64}


@pytest.fixture
def command(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from bench import gpu

    return gpu


def test_the_compiled_baseline_is_gpt2(command):
    model = tiny_hf(n_layer=2)
    load = Workload("ragged", [random_ids(9), random_ids(3)], 6, None)
    expected = command.OursOnGpu(model, device="cpu").generate(load, 0)
    assert command.Compiled(model, "eager").generate(load, 0) == expected


def test_every_entry_runs(command, capsys):
    command.race(command.entries(torch.device("cpu"), TOY, TOY, 2, "eager"), lambda: None, 1, math.inf)
    rows = [line.rsplit(maxsplit=1) for line in capsys.readouterr().out.splitlines()[1:]]
    rates = {label: float(rate.replace(",", "")) for label, rate in rows}
    assert len(rates) == 31 and min(rates.values()) > 0
    assert "batch x64, half, torch.compile" in rates


def test_nothing_starts_after_the_deadline(command, capsys):
    command.race(iter([command.Entry("late", pytest.fail, 1)]), lambda: None, 1, -math.inf)
    assert "out of time" in capsys.readouterr().out
