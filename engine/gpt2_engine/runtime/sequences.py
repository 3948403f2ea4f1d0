"""Sequences that a caller extends call by call, as transformers does with its cache.

A Sequence is an immutable record of inputs. Its blocks only save work: whatever is missing from them is
computed again. So eviction, an interrupted call, a forked process and pickling need no care from the caller.
"""

import logging
import weakref
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpt2_engine.backends.seam import EMBEDDED, Span, Want
from gpt2_engine.runtime.blocks import Table
from gpt2_engine.runtime.client import Client
from gpt2_engine.runtime.loop import Loop
from gpt2_engine.runtime.requests import Reading
from gpt2_engine.weights import Floats

logger = logging.getLogger("gpt2_engine")


@dataclass(eq=False)
class Lease:
    """A table, shared by a sequence and its prefixes. Only the one that is `length` long may write to it."""

    table: Table = field(default_factory=Table)
    length: int = 0


@dataclass(eq=False)
class Sequence:
    inputs: list[Any] = field(default_factory=list)  # each an id, or an embedding [width]
    positions: list[int] = field(default_factory=list)
    lease: Lease | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Sequence, (self.inputs, self.positions)

    def __deepcopy__(self, _: object) -> "Sequence":
        return self

    def prefix(self, length: int) -> "Sequence":
        return Sequence(self.inputs[:length], self.positions[:length], self.lease if length else None)


class Extension(NamedTuple):
    past: Sequence
    inputs: list[Any]
    positions: list[int]
    out: Floats  # for the outputs of the last len(out) inputs


class Continuation(Reading):
    """Reads a sequence from wherever its table ends."""

    def __init__(self, sequence: Sequence, want: Want, out: Floats) -> None:
        self._inputs = sequence.inputs
        tokens = [item if type(item) is int else EMBEDDED for item in sequence.inputs]
        super().__init__(tokens, want, out, sequence.positions)
        self._has_embeddings = EMBEDDED in tokens
        if sequence.lease:
            self.table, self.keeps_table, self.done = sequence.lease.table, True, False
        self.plain = self.plain and not self._has_embeddings and not self.table.cached

    def span(self, count: int) -> Span:
        if not self._has_embeddings:
            return super().span(count)
        # A span holds ids or embeddings, never both.
        start = self.table.cached
        kinds = [token == EMBEDDED for token in self.tokens[start : start + count]]
        count = [*kinds, not kinds[0]].index(not kinds[0])
        span = super().span(count)
        if kinds[0]:
            span.embeddings = np.stack(self._inputs[start : start + count])
        return span


class Shelf:
    """The tables that are kept between calls. Only the loop's thread touches it.

    They never take the cache's last window, so every request can be admitted sooner or later.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = weakref.ref(loop)
        self._blocks = blocks = loop.stepper.blocks
        self._budget = blocks.count - blocks.needed(loop.stepper.backend.config.n_positions)
        self._promised: OrderedDict[Table, int] = OrderedDict()  # blocks, least recently used first
        self._total = 0
        self._pins: Counter[Table] = Counter()  # of calls under way
        self._warned = False

    def pin(self, lease: Lease | None, pinned: list[Table]) -> None:
        if lease and lease.table in self._promised:
            self._pins[lease.table] += 1
            self._promised.move_to_end(lease.table)
            pinned.append(lease.table)

    def unpin(self, pinned: list[Table]) -> None:
        self._pins -= Counter(pinned)

    def lease(self, past: Sequence, length: int) -> Lease | None:
        """Room for `length` tokens that starts with all that is still cached of `past`."""
        source = past.lease if past.lease and past.lease.table in self._promised else None
        lease = source if source and source.length == len(past) else Lease()
        needed = self._blocks.needed(length)
        more = needed - self._promised.get(lease.table, 0)
        if not self._shrink_to(self._budget - more):
            if past and not self._warned:
                self._warned = True
                logger.warning(
                    "This batch does not fit in the KV cache, so some rows are computed anew at every step. "
                    "Raise cache_memory, or use a smaller batch."
                )
            return None
        self._total += more
        self._promised[lease.table], lease.length = needed, length
        if lease is not source:
            weakref.finalize(lease, Shelf._abandon, weakref.ref(self), lease.table).atexit = False
            if source and self._blocks.reserve(lease.table, length):
                self._blocks.fork(source.table, lease.table, min(len(past), source.table.cached))
        return lease

    def make_room(self, lengths: list[int]) -> None:
        self._shrink_to(self._blocks.count - sum(map(self._blocks.needed, lengths)))

    def _shrink_to(self, blocks: int) -> bool:
        if self._total > blocks:
            for table in [table for table in self._promised if table not in self._pins]:
                self._release(table)
                if self._total <= blocks:
                    break
        return self._total <= blocks

    def _release(self, table: Table) -> None:
        if table in self._promised:
            self._total -= self._promised.pop(table)
            self._blocks.release(table)

    @staticmethod
    def _abandon(reference: "weakref.ref[Shelf]", table: Table) -> None:
        if (shelf := reference()) and (loop := shelf._loop()):
            loop.post(partial(shelf._release, table))


class Sequences:
    """The callers' side. An engine has at most one, since each counts on all of its cache."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._shelves: weakref.WeakKeyDictionary[Loop, Shelf] = weakref.WeakKeyDictionary()

    def extend(self, batch: list[Extension], want: Want, keep: bool) -> list[Sequence]:
        """Fills each `out` and returns the longer sequences, which stay cached if `keep`."""
        grown = [
            Sequence(past.inputs + inputs, past.positions + positions) if inputs else past
            for past, inputs, positions, _ in batch
        ]
        backend = self._client.backend
        longest, window = max(map(len, grown), default=0), backend.config.n_positions
        if longest > window:
            raise ValueError(f"{longest} tokens pass the window of {window}; cut them shorter")
        if longest > (capacity := backend.block_count * backend.block_size):
            raise ValueError(f"{longest} tokens do not fit in a cache of {capacity}; raise cache_memory")
        loop, shelf = self._shelf()
        pinned: list[Table] = []

        def requests() -> Iterator[Continuation]:  # runs on the loop's thread
            for extension in batch:
                shelf.pin(extension.past.lease, pinned)
            for extension, sequence in zip(batch, grown, strict=True):
                if extension.inputs:
                    sequence.lease = shelf.lease(extension.past, len(sequence)) if keep else None
                    shelf.pin(sequence.lease, pinned)
                    yield Continuation(sequence, want, extension.out)

        try:
            with closing(self._client.run(requests())) as events:
                for _ in events:
                    pass
        finally:  # the call is cancelled by now, so the loop will not step these tables again
            loop.post(partial(shelf.unpin, pinned))
        return grown

    def make_room(self, lengths: list[int]) -> None:
        """Evicts idle sequences until requests of these lengths can run side by side."""
        loop, shelf = self._shelf()
        loop.post(partial(shelf.make_room, lengths[: self._client.backend.max_batch]))

    def _shelf(self) -> tuple[Loop, Shelf]:
        loop = self._client.loop
        return loop, self._shelves.get(loop) or self._shelves.setdefault(loop, Shelf(loop))
