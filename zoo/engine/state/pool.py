"""An allocator of numbered blocks, which are pages or spare state slots, with a cache of their contents."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable


class Pool:
    """Blocks are counted by reference.

    A block that was published under a key can be shared by that key. It stays cached after its last holder
    has released it, until its room is needed.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._reference_counts: dict[int, int] = {}
        self._free: list[int] = []  # released, with nothing cached
        self._evictable: OrderedDict[int, None] = OrderedDict()  # released but cached, the oldest first
        # Blocks are first used in order, so that memory is touched only as it is needed.
        self._first_unused = 0
        self._key_of_block: dict[int, Hashable] = {}
        self._block_of_key: dict[Hashable, int] = {}

    @property
    def available(self) -> int:
        return self.capacity - len(self._reference_counts)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._block_of_key

    def take(self) -> int:
        """A block to write to. One must be `available`."""
        if self._free:
            block = self._free.pop()
        elif self._first_unused < self.capacity:
            block = self._first_unused
            self._first_unused += 1
        else:
            block, _ = self._evictable.popitem(last=False)
            key = self._key_of_block.pop(block)
            del self._block_of_key[key]
        self._reference_counts[block] = 1
        return block

    def publish(self, block: int, key: Hashable) -> None:
        """Cache the block under `key`, unless either is cached already."""
        if key not in self._block_of_key and block not in self._key_of_block:
            self._block_of_key[key] = block
            self._key_of_block[block] = key

    def share(self, key: Hashable) -> int:
        """Hold the block that is cached under `key`."""
        block = self._block_of_key[key]
        self._evictable.pop(block, None)
        self._reference_counts[block] = self._reference_counts.get(block, 0) + 1
        return block

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._reference_counts[block] -= 1
            if self._reference_counts[block]:
                continue
            del self._reference_counts[block]
            if block in self._key_of_block:
                self._evictable[block] = None
            else:
                self._free.append(block)
