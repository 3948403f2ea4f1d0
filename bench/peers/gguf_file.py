"""Write a GPT-2 checkpoint in llama.cpp's format: `python -m bench.peers.gguf_file MODEL F16 FILE`."""

import sys

import gguf

from bench.peers.huggingface import load


def write(model: str, weights: str, path: str) -> None:
    """`weights` is "F32", "F16" or "Q8_0". As in llama.cpp's own files, vectors and positions stay F32."""
    source = load(model)
    config = source.config
    writer = gguf.GGUFWriter(path, "gpt2")
    writer.add_block_count(config.n_layer)
    writer.add_context_length(config.n_positions)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(config.n_inner or 4 * config.n_embd)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")  # ids in, ids out

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config.n_layer)
    for name, parameter in source.named_parameters():  # a tied head is left out; llama.cpp ties it again
        values = parameter.detach()
        if values.ndim == 2 and ".h." in name:
            values = values.T.contiguous()  # [in, out] to [out, in]
        kind = gguf.GGMLQuantizationType[weights if values.ndim == 2 and ".wpe." not in name else "F32"]
        target = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if target is None:
            raise ValueError(f"llama.cpp's GPT-2 has no tensor for {name}")
        writer.add_tensor(target, gguf.quantize(values.numpy(), kind), raw_dtype=kind)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write(*sys.argv[1:])
