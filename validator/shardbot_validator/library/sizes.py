"""Makes a call of real size small, while the op still accepts it.

Equal numbers are taken for one size, whether they are dims or arguments. Sizes that depend on each other, as a width
does on its blocks, are found by trial: the fewest that the op lets shrink together do.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardbot_validator.cases.ops.calls import Call

Place = tuple[int | str, int]
"""A dim of the nth tensor, or an argument with the position in its list."""
Size = tuple[Place, ...]
Sizes = dict[Size, int]

_SMALLEST_DIM, _SMALLEST_ARGUMENT = 4, 2
_LARGEST_KEPT = 6
"""An argument up to this may be a dim or a mode."""
_SMALL_ENOUGH, _ALWAYS_AFFORDABLE = 2000, 6000
_MOST_TRIES = 600
_MOST_TOGETHER = 4


def _numbers(call: Call) -> dict[Place, int]:
    found: dict[Place, int] = {(at, dim): n for at, t in enumerate(call.tensors) for dim, n in enumerate(t.shape)}
    for name, value in call.given.items():
        items = enumerate(value if isinstance(value, list | tuple) else [value])
        is_shape = name.endswith(("size", "sizes", "shape"))
        found |= {(name, at): n for at, n in items if type(n) is int and (n > _LARGEST_KEPT or is_shape)}
    return found


def _primes_in(number: int) -> Iterator[int]:
    for factor in range(2, math.isqrt(number) + 1):
        while number % factor == 0:
            number //= factor
            yield factor
    yield from [number] if number > 1 else ()


def _lengthened(tensor: Any, dim: int, length: int) -> Any:
    """Equal copies would make a wrong rule over that dim look right."""
    count = -(-length // tensor.shape[dim])
    if not tensor.is_floating_point():
        return torch.cat([tensor] * count, dim)
    return torch.cat([(tensor.double() * (1 - at / ((2 + dim) * count))).to(tensor.dtype) for at in range(count)], dim)


def _indices(tensor: Any, original: Any, changes: list[tuple[int, int]]) -> Any:
    """Integers may point into any size that was large enough for them."""
    largest = int(original.max())
    is_offsets = original.ndim == 1 and len(original) > 1 and bool((original.diff() >= 0).all())
    if is_offsets and (ends := [new for old, new in changes if old == largest]):
        return torch.linspace(min(int(original[0]), 1), ends[0], len(tensor)).round().to(tensor.dtype)
    bound = min((new for old, new in changes if old > largest), default=largest + 1)
    if int(tensor.max()) < bound:
        return tensor
    if tensor.numel() <= bound and int(tensor.min()) >= 0 and len(tensor.unique()) == tensor.numel():
        return tensor.flatten().argsort().argsort().reshape(tensor.shape).to(tensor.dtype)
    return tensor.where(tensor < 0, tensor % bound)


def _is_dim(size: Size) -> bool:
    return any(isinstance(owner, int) for owner, _ in size)


class Resizer:
    def __init__(self, call: Call, accepts: Callable[[Call], bool], limit: int) -> None:
        """No call is grown past `limit` elements."""
        self._call, self._accepts, self._numbers = call, accepts, _numbers(call)
        self._tries, self._limit, self._most = 0, limit, math.inf

    def _resized(self, sizes: Sizes) -> Call:
        new = {place: number for size, number in sizes.items() for place in size}
        changes = [(self._numbers[place], number) for place, number in new.items()]
        tensors = []
        for at, original in enumerate(self._call.tensors):
            tensor = original
            for dim, old in enumerate(original.shape):
                number = new.get((at, dim), old)
                tensor = (tensor if number <= old else _lengthened(tensor, dim, number)).narrow(dim, 0, number)
            is_index = tensor.dtype in (torch.int64, torch.int32) and tensor.numel()
            tensors.append((_indices(tensor, original, changes) if is_index else tensor).contiguous())
        arguments = {
            name: [new.get((name, at), item) for at, item in enumerate(value)]
            if isinstance(value, list | tuple)
            else new.get((name, 0), value)
            for name, value in self._call.given.items()
        }
        return Call(self._call.op, arguments).with_tensors(tensors)

    def _is_valid(self, sizes: Sizes) -> bool:
        self._tries += 1
        if self._tries > _MOST_TRIES:
            return False
        call = self._resized(sizes)
        return call.elements <= self._most and self._accepts(call)

    @staticmethod
    def _steps(sizes: Sizes, *, below_the_usual: bool) -> Iterator[Sizes]:
        """Smaller numbers for some of the sizes: the fewest sizes first, and for those the longest step."""

        def least(size: Size) -> int:
            return _SMALLEST_DIM if _is_dim(size) and not below_the_usual else _SMALLEST_ARGUMENT

        left = sorted((size for size in sizes if sizes[size] > least(size)), key=lambda size: -sizes[size])
        for size in (size for size in left if sizes[size] > _LARGEST_KEPT):
            # Sizes that differed stay apart where they can, so that a rule which confuses two dims shows.
            is_dim = least(size) == _SMALLEST_DIM
            usual = sorted((4, 6) if is_dim else (2, 3), key=lambda number: number in sizes.values())
            yield from ({size: number} for number in usual)
        for count in dict.fromkeys([*range(1, min(len(left), _MOST_TOGETHER) + 1), len(left)]):
            for together in itertools.combinations(left, count) if count else ():
                common = math.gcd(*(sizes[size] for size in together))
                most = min(sizes[size] // least(size) for size in together)
                divisors = [n for n in range(2, min(common, most) + 1) if common % n == 0]
                primes = (prime for prime in _primes_in(common) if prime <= most)  # As 43 tiles become one.
                for divisor in dict.fromkeys([*divisors[-1:], *divisors[len(divisors) // 2 :][:1], *primes]):
                    yield {size: sizes[size] // divisor for size in together}
                fewest = max(-(-least(size) * common // sizes[size]) for size in together)
                if count > 1 and fewest < common and common % fewest:  # As 7 tiles and their 7 scales become 2.
                    yield {size: sizes[size] // common * fewest for size in together}
                numbers = [sizes[size] for size in together]
                if count > 1 and max(numbers) - min(numbers) <= 2 and min(numbers) > _LARGEST_KEPT:  # As n and n + 1.
                    yield {size: sizes[size] - min(numbers) + _SMALLEST_DIM for size in together}

    def _descend(self, sizes: Sizes, *, below_the_usual: bool = False) -> Sizes:
        refused: list[Sizes] = []
        while True:
            for step in self._steps(sizes, below_the_usual=below_the_usual):
                if step not in refused and self._is_valid(sizes | step):
                    sizes = sizes | step
                    break
                refused.append(step)
                if self._tries > _MOST_TRIES:
                    return sizes
            else:
                return sizes

    def _smallest(self) -> Sizes:
        alike: dict[int, list[Place]] = {}
        for place, number in self._numbers.items():
            if number > 1:
                alike.setdefault(number, []).append(place)
        sizes = self._descend({tuple(places): number for number, places in alike.items()})
        if self._resized(sizes).elements > _SMALL_ENOUGH:  # Some numbers may be equal by chance.
            self._tries = 0
            sizes = self._descend({(place,): number for size, number in sizes.items() for place in size})
        if self._resized(sizes).elements > _SMALL_ENOUGH:
            self._tries = 0
            sizes = self._descend(sizes, below_the_usual=True)
        return sizes

    def _divisible(self, sizes: Sizes) -> Sizes:
        """With two of each tile that the op insists on, since it would refuse a rank's half of one."""
        ones: list[Size] = [(place,) for place, number in self._numbers.items() if number == 1]
        tiles = [size for size in sizes if sizes[size] > _LARGEST_KEPT and _is_dim(size)]
        groups = [
            group for count in range(1, _MOST_TOGETHER + 1) for group in itertools.combinations(tiles + ones, count)
        ]
        doubled: dict[Size, int] = {}
        for group in (group for group in groups if group[0] in tiles):
            wider = doubled | {size: 2 * sizes.get(size, 1) for size in group}
            if doubled.keys().isdisjoint(group) and self._is_valid(sizes | wider):
                doubled = wider
        return sizes | doubled

    def forms(self) -> Iterator[Call]:
        """The smallest call that two ranks can share, the smallest of all, and that with a size or two grown."""
        sizes = self._smallest()
        self._tries, self._most = 0, self._limit
        shared = self._divisible(sizes)
        yield (first := self._resized(shared))
        yield from [self._resized(sizes)] if shared != sizes else ()
        self._tries, self._most = 0, min(self._limit, max(_ALWAYS_AFFORDABLE, 2 * first.elements))
        alone = [(size,) for size in sizes]
        for growth in (1.5, 2, 3, 16):
            grown: set[Size] = set()
            for together in [*alone, *itertools.combinations(sizes, 2)]:
                other = sizes | {size: int(growth * sizes[size]) for size in together}
                if not grown.intersection(together) and other != shared and self._is_valid(other):
                    grown.update(together)
                    yield self._resized(other)
