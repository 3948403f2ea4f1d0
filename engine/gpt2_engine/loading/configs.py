"""`Config` from the ways in which transformers, the reference and nanoGPT describe a model."""

import math
from collections.abc import Mapping
from typing import Any

from gpt2_engine.loading.tensors import CheckpointError
from gpt2_engine.weights import Activation, Config

ACTIVATIONS: dict[str, Activation] = {
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu_erf",
    "relu": "relu",
}
# transformers' defaults, which a config.json may leave out.
SIZES = {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}
ALIASES = {
    "max_position_embeddings": "n_positions",
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
}


def parse_config(settings: Mapping[str, Any], origin: str) -> Config:
    """Settings under transformers' names."""
    settings = {
        **SIZES,
        **settings,
        **{ours: settings[alias] for alias, ours in ALIASES.items() if alias in settings},
    }

    def refuse(key: str, need: str) -> CheckpointError:
        return CheckpointError(f"{origin}: {key} is {settings.get(key)!r}, but must be {need}")

    def size(key: str) -> int:
        if type(settings[key]) is not int or settings[key] < 1:
            raise refuse(key, "a positive integer")
        return int(settings[key])

    def ids(key: str) -> tuple[int, ...]:
        value = settings.get(key)
        listed = value if isinstance(value, list) else [] if value is None else [value]
        if any(type(item) is not int for item in listed):
            raise refuse(key, "a token id")
        return tuple(listed)

    if settings.get("model_type", "gpt2") != "gpt2":
        raise refuse("model_type", "'gpt2': load other architectures with transformers")
    if settings.get("add_cross_attention"):
        raise refuse(
            "add_cross_attention", "false: load decoders of encoder-decoder models with transformers"
        )
    sizes = {key: size(key) for key in SIZES}
    if sizes["n_embd"] % sizes["n_head"]:
        raise refuse("n_head", f"a divisor of n_embd={sizes['n_embd']}")
    activation = settings.get("activation_function", "gelu_new")
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise refuse("activation_function", f"one of {', '.join(ACTIVATIONS)}")
    eps = settings.get("layer_norm_epsilon", 1e-5)
    if type(eps) not in (int, float) or not 0 <= eps < math.inf:
        raise refuse("layer_norm_epsilon", "a number of at least 0")
    return Config(
        **sizes,
        n_inner=4 * sizes["n_embd"] if settings.get("n_inner") is None else size("n_inner"),
        eps=eps,
        activation=ACTIVATIONS[activation],
        scale_by_head_size=bool(settings.get("scale_attn_weights", True)),
        scale_by_layer=bool(settings.get("scale_attn_by_inverse_layer_idx", False)),
        bos_token_id=next(iter(ids("bos_token_id")), None),
        eos_token_ids=ids("eos_token_id"),
    )


def reference_settings(cfg: Any) -> dict[str, Any]:
    return {key: getattr(cfg, key) for key in SIZES} | {"layer_norm_epsilon": getattr(cfg, "eps", 1e-5)}


def nanogpt_settings(model_args: Mapping[str, Any]) -> dict[str, Any]:
    """What the tensors' shapes cannot tell."""
    return {
        "n_head": model_args.get("n_head"),
        "activation_function": "gelu",
        "bias": model_args.get("bias", True),
    }
