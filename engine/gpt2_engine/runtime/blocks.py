"""Who holds which block of the KV cache, and which prefixes can be found there."""

import hashlib
import heapq
from array import array
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Table:
    """One sequence's share of the cache."""

    blocks: list[int] = field(default_factory=list)
    cached: int = 0  # tokens whose keys and values are final
    reserved: int = 0  # blocks that it may count on
    digests: list[bytes] = field(default_factory=list)  # of the prefix that ends each indexed block


class Blocks:
    """A block is free, held by one or more tables, or idle: held by none, but still in the prefix index.

    Only full blocks are shared, and a table writes only past `cached`, so shared blocks never change.
    """

    def __init__(self, count: int, size: int, idle_limit: int, copy: Callable[[int, int], None]) -> None:
        self.count, self.size = count, size
        self.reserved = 0
        self._idle_limit = idle_limit
        self._copy = copy
        self._untouched = 0  # no block from here on has been used, so its memory is not committed
        self._free: list[int] = []  # a heap
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._index: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    def needed(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def reserve(self, table: Table, tokens: int) -> bool:
        """Promises the table room for `tokens` in all, if there is that much left."""
        more = max(self.needed(tokens) - table.reserved, 0)
        if self.reserved + more > self.count:
            return False
        self.reserved += more
        table.reserved += more
        return True

    def grow(self, table: Table, tokens: int) -> None:
        while len(table.blocks) * self.size < tokens:
            assert len(table.blocks) < table.reserved
            table.blocks.append(self._take())

    def cut(self, table: Table) -> None:
        """Empties the table, but keeps its reservation."""
        for block in reversed(table.blocks):  # so that a prefix outlives what follows it
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._digest_of:
                    self._idle[block] = None
                else:
                    heapq.heappush(self._free, block)
        while len(self._idle) > self._idle_limit:
            self._evict()
        table.blocks, table.digests, table.cached = [], [], 0

    def release(self, table: Table) -> None:
        self.cut(table)
        self.reserved -= table.reserved
        table.reserved = 0

    def fork(self, source: Table, target: Table, tokens: int) -> None:
        """Makes the target start as the source's first `tokens`."""
        self.cut(target)
        full = tokens // self.size
        for block in source.blocks[:full]:
            self._hold(target, block)
        target.digests, target.cached = source.digests[:full], tokens
        if tokens % self.size:
            self.grow(target, tokens)
            self._copy(source.blocks[full], target.blocks[full])

    def match(self, table: Table, tokens: Sequence[int], limit: int) -> None:
        """Starts an empty table with the indexed blocks that hold a prefix of `tokens[:limit]`."""
        while self._index and table.cached + self.size <= limit:
            digest = self._next_digest(table, tokens)
            if digest not in self._index:
                break
            self._hold(table, self._index[digest])
            table.digests.append(digest)
            table.cached += self.size

    def publish(self, table: Table, tokens: Sequence[int]) -> None:
        """Enters the table's newly filled blocks in the prefix index."""
        while self._idle_limit and (len(table.digests) + 1) * self.size <= table.cached:
            block, digest = table.blocks[len(table.digests)], self._next_digest(table, tokens)
            table.digests.append(digest)
            if digest not in self._index and block not in self._digest_of:
                self._index[digest], self._digest_of[block] = block, digest

    def check(self, tables: Sequence[Table]) -> None:
        """Asserts the invariants, given every live table."""
        assert self._holders == Counter(block for table in tables for block in table.blocks)
        assert sorted([*self._free, *self._idle, *self._holders]) == list(range(self._untouched))
        assert self.held <= self.reserved == sum(table.reserved for table in tables) <= self.count
        assert {block: digest for digest, block in self._index.items()} == self._digest_of
        assert self._idle.keys() == self._digest_of.keys() - self._holders.keys()
        assert len(self._idle) <= self._idle_limit and self._untouched <= self.count

    def _next_digest(self, table: Table, tokens: Sequence[int]) -> bytes:
        start = len(table.digests) * self.size
        before = table.digests[-1] if table.digests else b""
        return hashlib.blake2b(before + array("i", tokens[start : start + self.size]).tobytes()).digest()

    def _hold(self, table: Table, block: int) -> None:
        self._idle.pop(block, None)
        self._holders[block] += 1
        table.blocks.append(block)

    def _take(self) -> int:
        if not self._free and self._untouched < self.count:
            self._free.append(self._untouched)
            self._untouched += 1
        elif not self._free:
            self._evict()
        block = heapq.heappop(self._free)
        self._holders[block] = 1
        return block

    def _evict(self) -> None:
        block, _ = self._idle.popitem(last=False)
        del self._index[self._digest_of.pop(block)]
        heapq.heappush(self._free, block)
