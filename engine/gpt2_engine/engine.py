"""The public face of the engine: checks a call, hands it to the loop, and shapes the results."""

import logging
import os
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Mapping
from contextlib import aclosing, closing
from itertools import repeat
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack, get_args

import numpy as np

from gpt2_engine.backends import create_backend
from gpt2_engine.backends.seam import Precision, Want
from gpt2_engine.loading.sources import Module, Pretrained, Source
from gpt2_engine.loading.tokenizers import load_tokenizer
from gpt2_engine.options import GenerateOptions, Options, one_of, parse_options, whole_number
from gpt2_engine.prompts import Prompt, Vocabulary, split_prompts
from gpt2_engine.results import Chunk, Score
from gpt2_engine.runtime.client import Client
from gpt2_engine.runtime.generation import Generation, most_cached
from gpt2_engine.runtime.requests import Reading
from gpt2_engine.scoring import Scorer
from gpt2_engine.weights import Floats
from gpt2_kernels.machine import usable_cores

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger("gpt2_engine")


class Settings(TypedDict, total=False):
    """The keyword arguments of `Engine.from_pretrained` and `Engine.from_module`."""

    tokenizer: Any
    device: Any
    precision: Precision
    threads: int | None
    speculate: bool
    prefix_cache: bool
    cache_memory: int | None
    backend: str


class Engine:
    """GPT-2 for generating and scoring. Any number of threads may call it; their requests share batches."""

    def __init__(
        self,
        source: Source,
        tokenizer: Any = None,
        device: Any = "auto",
        precision: Precision = "fp32",
        threads: int | None = None,
        speculate: bool = True,
        prefix_cache: bool = True,
        cache_memory: int | None = None,
        backend: str = "auto",
    ) -> None:
        self.precision: Precision = one_of("precision", precision, get_args(Precision))
        self.threads = usable_cores() if threads is None else whole_number("threads", threads, 1, 1024)
        if cache_memory is not None:
            cache_memory = whole_number("cache_memory", cache_memory, 1)
        one_of("backend", backend, ("auto", "torch", "triton"))
        weights, folder = source.load()
        self.name, self.config = source.name, weights.config
        self.tokenizer = load_tokenizer(tokenizer, folder)
        self.vocabulary = Vocabulary(self.config, self.tokenizer)
        kernels = create_backend(weights, str(device), backend, precision, self.threads, cache_memory)
        self.client = Client(kernels, speculate, prefix_cache)
        self._capacity = kernels.block_count * kernels.block_size
        self._warned_of_sliding = False
        self._close = weakref.finalize(self, self.client.close)  # also at exit, while threads can still stop
        given_tokenizer = None if tokenizer is None else self.tokenizer
        self._recipe: tuple[Any, ...] = (
            *(source, given_tokenizer, device, precision, threads),
            *(speculate, prefix_cache, cache_memory, backend),
        )

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str] = "gpt2",
        *,
        revision: str | None = None,
        n_head: int | None = None,
        **settings: Unpack[Settings],
    ) -> Self:
        """Loads a hub name, a folder or a checkpoint file. `n_head` is for a bare state dict."""
        return cls(Pretrained(name, revision, n_head), **settings)

    @classmethod
    def from_module(cls, model: Any, **settings: Unpack[Settings]) -> Self:
        """Takes the present weights of a reference GPT2, or of a GPT-2 from transformers."""
        return cls(Module(model), **settings)

    def generate(self, prompt: Prompt | Iterable[Prompt], **options: Unpack[GenerateOptions]) -> Any:
        """A Completion for a prompt, or a list for a list. With `n > 1`, each is itself a list of n."""
        job = self.prepare(prompt, options)
        with closing(self.client.run(job.requests())) as chunks:
            return job.arrange(chunks)

    def stream(
        self, prompt: Prompt | Iterable[Prompt], **options: Unpack[GenerateOptions]
    ) -> Generator[Chunk, None, None]:
        """Yields text and tokens as they are made. Leaving the loop cancels the rest."""
        return self._holding(self.client.run(self.prepare(prompt, options).requests(), streaming=True))

    async def agenerate(self, prompt: Prompt | Iterable[Prompt], **options: Unpack[GenerateOptions]) -> Any:
        """`generate` for asyncio. Cancelling the task cancels the work."""
        job = await self._prepare_aside(prompt, options)
        async with aclosing(self.client.arun(job.requests())) as chunks:
            return job.arrange([chunk async for chunk in chunks])

    async def astream(
        self, prompt: Prompt | Iterable[Prompt], **options: Unpack[GenerateOptions]
    ) -> AsyncGenerator[Chunk, None]:
        """`stream` for asyncio."""
        job = await self._prepare_aside(prompt, options)
        async with aclosing(self.client.arun(job.requests(), streaming=True)) as chunks:
            async for chunk in chunks:
                yield chunk

    def logits(self, ids: Prompt | Iterable[Prompt]) -> Any:
        """A float32 tensor [tokens, vocab] for a prompt, or a list of them for a list."""
        return self._read(ids, Want.LOGITS, self.config.vocab_size)

    def hidden_states(self, ids: Prompt | Iterable[Prompt]) -> Any:
        """A float32 tensor [tokens, width] after the last LayerNorm, or a list of them for a list."""
        return self._read(ids, Want.HIDDEN, self.config.n_embd)

    def score(
        self,
        text: Prompt | Iterable[Prompt],
        context: Prompt | Iterable[Prompt] | None = None,
        bos: bool = False,
        window: int | None = None,
        stride: int | None = None,
    ) -> Any:
        """A Score for a text of any length, or a list for a list.

        `context` is one prompt, or one per text. `bos` puts the start token before everything. A text longer
        than `window` is scored in windows that start `stride` apart, by default half a window.
        """
        texts, many = split_prompts(text)
        contexts, one_each = ([[]], False) if context is None else split_prompts(context)
        if one_each and len(contexts) not in (0, len(texts)):
            raise ValueError(
                f"there are {len(contexts)} contexts for {len(texts)} texts; give one, or one each"
            )
        for item in (*texts, *contexts):
            self.vocabulary.check(item)
        paired = zip(
            contexts if one_each and contexts else repeat(next(iter(contexts), [])), texts, strict=False
        )
        scores = [Score() for _ in texts]
        for number, part in self.stream_scores(paired, bos, window, stride):
            scores[number] += part
        return scores if many else scores[0]

    def stream_scores(
        self,
        pairs: Iterable[tuple[Prompt | None, Prompt]],
        bos: bool = False,
        window: int | None = None,
        stride: int | None = None,
    ) -> Generator[tuple[int, Score], None, None]:
        """Scores (context, text) pairs in bounded memory. Yields (pair number, Score) for each window."""
        longest = min(self.config.n_positions, self._capacity + 1)
        window = longest if window is None else whole_number("window", window, 2, longest)
        stride = max(window // 2, 1) if stride is None else whole_number("stride", stride, 1, window)
        start = self.vocabulary.start() if bos else []

        def with_ids() -> Iterator[tuple[list[int], Prompt]]:
            last, ids = None, start
            for context, text in pairs:
                if context is not last:
                    last, ids = context, start + ([] if context is None else self.vocabulary.ids(context))
                yield ids, text

        return self._holding(Scorer(self.client, self.vocabulary, window, stride).run(with_ids()))

    def prepare(self, prompt: Prompt | Iterable[Prompt], arguments: Mapping[str, Any]) -> "Job":
        """Checks and tokenises a call to generate."""
        options = parse_options(arguments, self.vocabulary)
        given, many = split_prompts(prompt)
        prompts = [self.vocabulary.ids(item) or self.vocabulary.start() for item in given]
        longest, window = max(map(len, prompts), default=0), self.config.n_positions
        if options.prompt_logprobs is not None and longest - (not options.max_new_tokens) > window:
            raise ValueError(
                f"prompt_logprobs needs a prompt of at most {window} tokens, not {longest}; use score"
            )
        if prompts and options.max_new_tokens and longest + options.max_new_tokens - 1 > window:
            overflow = (
                f"{longest} prompt tokens and {options.max_new_tokens} new ones pass the window of {window}"
            )
            if options.overflow == "error":
                raise ValueError(f"{overflow}; shorten either, or choose overflow='slide' or 'shift'")
            if options.overflow == "slide" and not self._warned_of_sliding:
                self._warned_of_sliding = True
                logger.warning(
                    f"{overflow}. Beyond it, every token recomputes the whole window, as the reference does. "
                    "overflow='shift' drops the older half of the context instead, and keeps its speed."
                )
        if options.max_new_tokens or options.prompt_logprobs is not None:
            self._require_room(most_cached(longest, options, window))
        return Job(self, prompts, many, options)

    def close(self) -> None:
        """Stops the threads and frees the weights and the cache. Calls under way fail."""
        self._close()
        self._recipe = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """An engine is pickled as the recipe to load it again."""
        if not self._recipe:
            raise RuntimeError("this engine is closed; make a new one")
        return type(self), self._recipe

    def __repr__(self) -> str:
        state = self.client.backend.description if self._recipe else "closed"
        return f"<Engine {self.name}, {self.precision}, {state}>"

    def _holding(self, events: Iterator[Any]) -> Generator[Any, None, None]:
        """Keeps the engine alive for as long as its stream."""
        yield from events

    async def _prepare_aside(self, prompt: Any, options: Mapping[str, Any]) -> "Job":
        import asyncio

        if isinstance(prompt, str) and len(prompt) < 4096:
            return self.prepare(prompt, options)
        return await asyncio.to_thread(self.prepare, prompt, options)

    def _require_room(self, tokens: int) -> None:
        if tokens > self._capacity:
            raise ValueError(f"{tokens} tokens do not fit in a cache of {self._capacity}; raise cache_memory")

    def _read(self, given: Any, want: Want, width: int) -> "Tensor | list[Tensor]":
        import torch

        items, many = split_prompts(given)
        prompts = [self.vocabulary.ids(item) for item in items]
        longest = max(map(len, prompts), default=0)
        if longest > self.config.n_positions:
            raise ValueError(
                f"{longest} tokens pass the window of {self.config.n_positions}; cut them shorter"
            )
        self._require_room(longest)
        arrays = [np.empty((len(ids), width), np.float32) for ids in prompts]
        for _ in self.client.run(Reading(ids, want, out) for ids, out in zip(prompts, arrays, strict=True)):
            pass
        tensors = list(map(torch.from_numpy, arrays))
        return tensors if many else tensors[0]


class Job:
    """A checked call to generate."""

    def __init__(self, engine: Engine, prompts: list[list[int]], many: bool, options: Options) -> None:
        self.prompts, self.options, self._many = prompts, options, many
        self._window, self._tokenizer = engine.config.n_positions, engine.tokenizer

    def requests(
        self, noise: Callable[[int], Callable[[int], Floats]] | None = None, interval: float = 0.0
    ) -> Iterator[Generation]:
        n = self.options.n
        for index in range(len(self.prompts) * n):
            prompt = self.prompts[index // n]
            yield Generation(
                index, prompt, self.options, self._window, self._tokenizer, noise and noise(index), interval
            )

    def arrange(self, chunks: Iterable[Chunk]) -> Any:
        """The results in the shape of the call."""
        n = self.options.n
        flat = [chunk.completion() for chunk in sorted(chunks, key=lambda chunk: chunk.index)]
        results = flat if n == 1 else [flat[at : at + n] for at in range(0, len(flat), n)]
        return results if self._many else results[0]
