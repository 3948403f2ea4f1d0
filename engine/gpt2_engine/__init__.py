"""A fast GPT-2 inference engine that keeps GPT-2's answers."""

from gpt2_engine.dropins import accelerate
from gpt2_engine.engine import Engine
from gpt2_engine.loading.tensors import CheckpointError
from gpt2_engine.results import Chunk, Completion, Score, TokenLogprobs

__all__ = ["CheckpointError", "Chunk", "Completion", "Engine", "Score", "TokenLogprobs", "accelerate"]
