"""A cell's work for models with the interface of transformers or of the reference.

As a program it does one cell in transformers, which is what the command line is compared with.
"""

import pickle
import sys
from typing import Any

import torch
import transformers

from bench.peers.huggingface import load
from bench.sweep.cells import FEATURES, Cell

HUB: Any = transformers


def load_original(cell: Cell) -> Any:
    if cell.feature == "classifying":
        return HUB.GPT2ForSequenceClassification.from_pretrained(cell.model, pad_token_id=0).eval()
    model = load(cell.model)
    model.generation_config.eos_token_id = None
    model.generation_config.pad_token_id = 0
    return model


@torch.no_grad()
def call_hf(model: Any, tokenizer: Any, cell: Cell, prompts: list[list[int]]) -> None:
    ids, options = torch.tensor(prompts), FEATURES[cell.feature]
    if cell.feature in ("scoring", "classifying"):
        model(ids, labels=ids if cell.feature == "scoring" else None, use_cache=False)
        return
    arguments = {"do_sample": True, "top_k": options.get("top_k", 0)} if options else {}
    arguments |= {name: options[name] for name in ("top_p", "repetition_penalty") if name in options}
    arguments |= {"num_return_sequences": options.get("n", 1)}
    if "stop" in options:
        arguments |= {"stop_strings": options["stop"], "tokenizer": tokenizer}
    if "logprobs" in options:
        arguments |= {"output_logits": True, "return_dict_in_generate": True}
    # transformers stops at the window, so past it each token is a call.
    for count in [1] * cell.new_tokens if cell.feature == "overflow" else [cell.new_tokens]:
        ids = ids[:, -model.config.n_positions :]
        ids = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **arguments)
    for logits in getattr(ids, "logits", ()):
        logits.log_softmax(-1).topk(options["logprobs"])


def call_reference(model: Any, cell: Cell, prompts: list[list[int]]) -> None:
    ids, top_k = torch.tensor(prompts), FEATURES[cell.feature].get("top_k")
    if cell.feature == "classifying":
        model(ids, torch.ones_like(ids, dtype=torch.bool))
    elif cell.feature == "scoring":
        model(ids[:, :-1], ids[:, 1:])
    else:
        model.generate(ids, cell.new_tokens, float(bool(top_k)), top_k)


if __name__ == "__main__":
    given, rows = pickle.load(sys.stdin.buffer)
    call_hf(load_original(given), HUB.AutoTokenizer.from_pretrained(given.model), given, rows)
