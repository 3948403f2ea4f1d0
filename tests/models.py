"""Oracles and small models for the tests."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel


def load_hf(name):
    return GPT2LMHeadModel.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()


def tiny_hf(seed=0, **settings):
    """Awkward sizes, and weights large enough that attention is far from flat and no bias or gain is idle."""
    sizes = {"vocab_size": 131, "n_positions": 96, "n_embd": 72, "n_layer": 3, "n_head": 3}
    special = {"bos_token_id": 1, "eos_token_id": None}
    config = GPT2Config(**sizes | special | settings, attn_implementation="eager")
    torch.manual_seed(seed)
    model = GPT2LMHeadModel(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 2:
                parameter.normal_(0, 1.5 / config.n_embd**0.5)
            else:
                parameter.normal_(float("ln_" in name and "weight" in name), 0.2)
    return model


def random_ids(count, vocab=131, seed=0):
    return torch.randint(vocab, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@torch.no_grad()
def hf_logits(model, ids):
    return model(torch.tensor([ids])).logits[0]


def divergence(expected, actual):
    """The mean KL divergence between rows of logits, and the share with the same top token."""
    total = 0.0
    for p, q in zip(expected.split(256), actual.split(256), strict=True):
        p, q = p.double().log_softmax(-1), q.double().log_softmax(-1)
        total += (p.exp() * (p - q)).sum().item()
    return total / len(expected), (expected.argmax(-1) == actual.argmax(-1)).double().mean().item()
