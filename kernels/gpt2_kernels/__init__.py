"""The kernels behind gpt2-engine. `_cpu` is the C++ extension."""
