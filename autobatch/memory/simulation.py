"""Where CUDA's caching allocator would put a step's blocks, for when there is no GPU to replay them on."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass

from autobatch.memory.forecast import Move

_MIB = 2**20
_STEPS = 3  # fragmentation can let two steps pass and fail the third


def would_fit(moves: Sequence[Move], batch_size: int, room_bytes: float) -> bool:
    """Whether some steps of these moves fit. What the first leaves, such as optimizer state, stays where it is."""
    allocator, lasting = _Allocator(room_bytes), set[int]()
    blocks: dict[int, _Block] = {}
    for _ in range(_STEPS):
        for key, curve, *_ in moves:
            if key in lasting:
                continue
            if curve is None:
                allocator.free(blocks.pop(key))
            elif (block := allocator.allocate(round(curve.at(batch_size)))) is None:
                return False
            else:
                blocks[key] = block
        lasting = set(blocks)
    return True


@dataclass(eq=False)
class _Block:
    """A part of a segment, between its neighbours."""

    nbytes: int
    address: int
    pool: list[_Block]
    is_free: bool = False
    before: _Block | None = None
    after: _Block | None = None

    def order(self) -> tuple[int, int]:
        return self.nbytes, self.address


class _Allocator:
    """Takes the smallest cached block that is large enough. Only a segment that is all free can go back to the card."""

    def __init__(self, room_bytes: float) -> None:
        self._room_bytes, self._next_address = room_bytes, 0
        self._small: list[_Block] = []
        self._large: list[_Block] = []

    def allocate(self, nbytes: int) -> _Block | None:
        nbytes = _rounded_up(max(nbytes, 1), 512)
        pool = self._small if nbytes <= _MIB else self._large
        index = bisect_left(pool, (nbytes, 0), key=_Block.order)
        block = pool.pop(index) if index < len(pool) else self._new_segment(nbytes, pool)
        if block is None:
            return None
        block.is_free, left = False, block.nbytes - nbytes
        if left > (0 if pool is self._small else _MIB):
            rest = _Block(left, block.address + nbytes, pool, before=block, after=block.after)
            if block.after is not None:
                block.after.before = rest
            block.nbytes, block.after = nbytes, rest
            self.free(rest)
        return block

    def _new_segment(self, nbytes: int, pool: list[_Block]) -> _Block | None:
        nbytes = 20 * _MIB if _MIB < nbytes < 10 * _MIB else _rounded_up(nbytes, 2 * _MIB)
        for cached in (self._small, self._large) if nbytes > self._room_bytes else ():
            self._room_bytes += sum(each.nbytes for each in cached if not (each.before or each.after))
            cached[:] = [each for each in cached if each.before or each.after]
        if nbytes > self._room_bytes:
            return None
        self._room_bytes -= nbytes
        self._next_address += nbytes
        return _Block(nbytes, self._next_address - nbytes, pool)

    def free(self, block: _Block) -> None:
        pool, before, after = block.pool, block.before, block.after
        for neighbour in (before, after):
            if neighbour is not None and neighbour.is_free:
                del pool[bisect_left(pool, neighbour.order(), key=_Block.order)]
                block.nbytes += neighbour.nbytes
                if neighbour is before:
                    block.address, block.before = neighbour.address, neighbour.before
                else:
                    block.after = neighbour.after
        if block.before is not None:
            block.before.after = block
        if block.after is not None:
            block.after.before = block
        block.is_free = True
        insort(pool, block, key=_Block.order)


def _rounded_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit
