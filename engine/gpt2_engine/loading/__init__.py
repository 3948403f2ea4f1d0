"""From a hub name, a folder, a file or a live module to `Weights` and a tokenizer."""
