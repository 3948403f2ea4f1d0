"""`gpt2-engine info`"""

from dataclasses import asdict
from importlib.metadata import version
from typing import Annotated, Any

from typer import Context, Option

from gpt2_engine.cli import flags
from gpt2_engine.cli.terminal import write_facts
from gpt2_kernels import _cpu, machine


def info(
    context: Context,
    model: Annotated[str | None, Option("--model", "-m", help="Also load and describe this model.")] = None,
    revision: flags.Revision = None,
    n_head: flags.NHead = None,
    device: flags.Device = "auto",
    precision: flags.Precision = "fp32",
    json: flags.Json = False,
) -> None:
    """Show what the engine will use on this machine."""
    facts: dict[str, Any] = {
        "version": version("gpt2-engine"),
        "instruction_set": machine.instruction_set(),
        "instruction_sets": _cpu.instruction_sets(),
        "cores": machine.usable_cores(),
        "memory_mib": machine.usable_memory() >> 20,
    }
    if model is not None:
        engine = flags.load_engine(context.params)
        backend = engine.client.backend
        facts |= {"model": engine.name, "backend": backend.description, "precision": engine.precision}
        facts |= asdict(engine.config) | {"tokenizer": engine.tokenizer is not None}
        facts |= {
            "weights_mib": backend.weight_bytes >> 20,
            "cache_tokens": backend.block_count * backend.block_size,
        }
    write_facts(facts, json)
