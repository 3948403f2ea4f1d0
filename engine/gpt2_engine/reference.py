"""GPT-2 in plain torch: the ground truth for every backend. It is trainable, and never optimised."""

import math
from dataclasses import dataclass
from os import PathLike
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

INITIAL_STD = 0.02


@dataclass
class GPT2Config:
    """The defaults are GPT-2 small."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    eps: float = 1e-5
    dropout: float = 0.1


class CausalSelfAttention(nn.Module):
    mask: Tensor

    def __init__(self, cfg: GPT2Config) -> None:
        super().__init__()
        self.n_head = cfg.n_head
        self.d = cfg.n_embd
        self.c_attn = nn.Linear(self.d, 3 * self.d)
        self.c_proj = nn.Linear(self.d, self.d)
        self.attn_drop = nn.Dropout(cfg.dropout)
        self.resid_drop = nn.Dropout(cfg.dropout)
        slots = torch.arange(cfg.n_positions)
        self.register_buffer("mask", (slots[:, None] >= slots)[None, None], persistent=False)

    def forward(self, x: Tensor, pad_mask: Tensor | None = None) -> Tensor:
        """x is [batch, time, width]; pad_mask is [batch, time] and true at real tokens."""
        time = x.size(1)
        # Each is [batch, head, time, head size].
        query, key, value = self.c_attn(x).unflatten(-1, (3, self.n_head, -1)).permute(2, 0, 3, 1, 4)
        visible = self.mask[..., :time, :time]
        if pad_mask is not None:
            visible = visible & pad_mask[:, None, None]
        scores = query @ key.mT / math.sqrt(query.size(-1))
        weights = self.attn_drop(scores.masked_fill(~visible, -math.inf).softmax(-1))
        heads = weights @ value
        return cast(Tensor, self.resid_drop(self.c_proj(heads.transpose(1, 2).flatten(2))))


class MLP(nn.Module):
    def __init__(self, cfg: GPT2Config) -> None:
        super().__init__()
        inner = 4 * cfg.n_embd
        self.c_fc = nn.Linear(cfg.n_embd, inner)
        self.c_proj = nn.Linear(inner, cfg.n_embd)
        self.drop = nn.Dropout(cfg.dropout)

    def forward(self, x: Tensor) -> Tensor:
        expanded = functional.gelu(self.c_fc(x), approximate="tanh")
        return cast(Tensor, self.drop(self.c_proj(expanded)))


class Block(nn.Module):
    """Attention and then the MLP, each reading a normalised copy of the residual stream and adding to it."""

    def __init__(self, cfg: GPT2Config) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(cfg.n_embd, cfg.eps)
        self.attn = CausalSelfAttention(cfg)
        self.ln_2 = nn.LayerNorm(cfg.n_embd, cfg.eps)
        self.mlp = MLP(cfg)

    def forward(self, x: Tensor, pad_mask: Tensor | None = None) -> Tensor:
        attended = x + self.attn(self.ln_1(x), pad_mask)
        return cast(Tensor, attended + self.mlp(self.ln_2(attended)))


class GPT2(nn.Module):
    """Parameters are named as in transformers' GPT2LMHeadModel, but matrices are (out, in)."""

    def __init__(self, cfg: GPT2Config) -> None:
        super().__init__()
        self.cfg = cfg
        self.transformer: Any = nn.ModuleDict()
        self.transformer.wte = nn.Embedding(cfg.vocab_size, cfg.n_embd)
        self.transformer.wpe = nn.Embedding(cfg.n_positions, cfg.n_embd)
        self.transformer.drop = nn.Dropout(cfg.dropout)
        self.transformer.h = nn.ModuleList(Block(cfg) for _ in range(cfg.n_layer))
        self.transformer.ln_f = nn.LayerNorm(cfg.n_embd, cfg.eps)
        self.lm_head = nn.Linear(cfg.n_embd, cfg.vocab_size, bias=False)

        # The order of these draws decides which weights a torch seed gives.
        for module in self.modules():
            if isinstance(module, nn.Embedding | nn.Linear):
                nn.init.normal_(module.weight, std=INITIAL_STD)
                if (bias := getattr(module, "bias", None)) is not None:
                    nn.init.zeros_(bias)
        # Two projections a layer add to the residual stream: their variances sum to that of one.
        for module in self.modules():
            if isinstance(module, CausalSelfAttention | MLP):
                nn.init.normal_(module.c_proj.weight, std=INITIAL_STD / math.sqrt(2 * cfg.n_layer))
        self.lm_head.weight = self.transformer.wte.weight

    def hidden_states(self, idx: Tensor, pad_mask: Tensor | None = None) -> Tensor:
        """Token ids [batch, time] to states [batch, time, width], after the last LayerNorm."""
        body, time = self.transformer, idx.size(1)
        if time > self.cfg.n_positions:
            raise ValueError(f"{time} tokens do not fit in n_positions={self.cfg.n_positions}")
        positions = torch.arange(time, device=idx.device)
        stream = body.drop(body.wte(idx) + body.wpe(positions))
        for block in body.h:
            stream = block(stream, pad_mask)
        return cast(Tensor, body.ln_f(stream))

    def forward(self, idx: Tensor, targets: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Logits [batch, time, vocab], and the mean loss on targets (already shifted; -100 is skipped)."""
        logits = self.lm_head(self.hidden_states(idx))
        if targets is None:
            return logits, None
        return logits, functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    @torch.no_grad()
    def generate(
        self,
        idx: Tensor,
        max_new_tokens: int,
        temperature: float = 1.0,
        top_k: int | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """The prompt and its continuation, each token from the last n_positions. Temperature 0 is greedy."""
        for _ in range(max_new_tokens):
            scores = self(idx[:, -self.cfg.n_positions :])[0][:, -1]
            if temperature == 0:
                chosen = scores.argmax(-1, keepdim=True)
            else:
                scores = scores / temperature
                if top_k is not None:
                    floor = scores.topk(min(top_k, self.cfg.vocab_size)).values[:, -1, None]
                    scores = scores.masked_fill(scores < floor, -math.inf)
                chosen = scores.softmax(-1).multinomial(1, generator=generator)
            idx = torch.hstack([idx, chosen])
        return idx

    @classmethod
    def from_pretrained(cls, name: str | PathLike[str] = "gpt2") -> tuple[Self, Any]:
        """This model with the weights of a hub name or folder, and transformers' model to compare it with."""
        from transformers import GPT2LMHeadModel

        theirs = GPT2LMHeadModel.from_pretrained(name, dtype=torch.float32).eval()
        c = theirs.config
        departures = {
            "activation_function": c.activation_function
            not in ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
            "n_inner": c.n_inner not in (None, 4 * c.n_embd),
            "scale_attn_weights": not c.scale_attn_weights,
            "scale_attn_by_inverse_layer_idx": c.scale_attn_by_inverse_layer_idx,
        }
        for key, departs in departures.items():
            if departs:
                raise ValueError(f"{name} has {key}={getattr(c, key)!r}, which only Engine supports")

        ours = cls(
            GPT2Config(c.vocab_size, c.n_positions, c.n_embd, c.n_layer, c.n_head, c.layer_norm_epsilon, 0.0)
        )
        if not torch.equal(theirs.lm_head.weight, theirs.transformer.wte.weight):
            ours.lm_head.weight = nn.Parameter(torch.empty_like(ours.lm_head.weight))
        # transformers keeps the blocks' matrices as (in, out); `t` leaves their vectors alone.
        state = theirs.state_dict()
        ours.load_state_dict(
            {key: state[key].t() if ".h." in key else state[key] for key in ours.state_dict()}
        )
        return ours.eval(), theirs


class GPT2Classifier(nn.Module):
    """A linear head on the state of each row's last real token. Rows are padded on the right."""

    def __init__(self, gpt: GPT2, n_classes: int) -> None:
        super().__init__()
        self.gpt = gpt
        self.head = nn.Linear(gpt.cfg.n_embd, n_classes)

    def forward(self, idx: Tensor, pad_mask: Tensor) -> Tensor:
        states = self.gpt.hidden_states(idx, pad_mask)
        lengths = pad_mask.sum(dim=1)
        return cast(Tensor, self.head(states[torch.arange(len(states)), lengths - 1]))


def count_parameters(model: nn.Module) -> int:
    """Tied parameters count once."""
    return sum(map(Tensor.numel, model.parameters()))
