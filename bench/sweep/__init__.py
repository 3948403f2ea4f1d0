"""Times every feature through every interface, beside transformers: `python -m bench.sweep`."""
