"""Benchmarks. `python -m bench.race` times this engine beside the others that run GPT-2."""
