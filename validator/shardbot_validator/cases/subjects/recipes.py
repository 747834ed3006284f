"""A recipe's case is a pick of its choices. So covering, shrinking and mutating are the same for every recipe."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from shardbot_validator.cases.covering import Covering
from shardbot_validator.cases.programs import Case, Program, short_hash
from shardbot_validator.protocol.placement import Mesh, Placements
from shardbot_validator.protocol.results import Cases, Json
from shardbot_validator.protocol.scope import Scope

Written = tuple[Program, Mesh, Sequence[Placements]]
Pick = dict[str, int]
"""For each choice, the position of its value."""

_CANDIDATES = 6
_MISSES_IN_A_ROW = 400


def mostly(values: Sequence[Any], times: int) -> tuple[Any, ...]:
    """For `planned`: the simplest value is drawn `times` as often as each of the others."""
    return *[values[0]] * times, *values[1:]


@dataclass(frozen=True, eq=False)
class Recipe:
    choices: Mapping[str, Sequence[Any]]
    """The simplest value of each comes first."""
    write: Callable[..., Written | None]
    """Takes the choices as keywords. None if they do not fit together."""
    planned: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Where a plan uses only these values of a choice. The others are for shrinking to."""
    strength: int = 3
    """A plan covers every combination of this many choices, as far as its length allows."""
    subject: str = ""
    """The name that it is registered under."""

    def case(self, pick: Pick, seed: int = 0) -> "RecipeCase | None":
        written = self.write(**{name: values[pick[name]] for name, values in self.choices.items()})
        if written is None:
            return None
        program, mesh, placements = written
        setting: dict[str, Any] = {"program": program, "mesh": mesh, "placements": tuple(placements), "seed": seed}
        return RecipeCase(subject=self.subject, recipe=self, pick=pick, shares="whole", **setting)

    def load(self, stored: Json) -> "RecipeCase":
        if (case := self.case(stored["pick"], int(stored["seed"]))) is None:
            raise ValueError(f"{self.subject} has no such case")
        return case

    def cases(self, scope: Scope) -> Iterator["RecipeCase"]:
        rng, covering = random.Random(short_hash(scope.seed, self.subject)), Covering(self.strength)
        positions = {
            name: [values.index(value) for value in self.planned.get(name, values)]
            for name, values in self.choices.items()
        }
        seen: set[str] = set()
        misses = 0
        while misses < _MISSES_IN_A_ROW:
            picks = [{name: rng.choice(own) for name, own in positions.items()} for _ in range(_CANDIDATES)]
            picks.sort(key=lambda pick: -covering.gain(list(pick.items())))
            cases = filter(None, (self.case(pick, scope.seed) for pick in picks))
            fitting = (case for case in cases if not scope.world_size or case.mesh == Mesh((scope.world_size,)))
            case = next((case for case in fitting if case.id not in seen), None)
            misses = 0 if case else misses + 1
            if case:
                seen.add(case.id)
                covering.add(list(case.pick.items()))
                yield case


@dataclass(frozen=True, eq=False, kw_only=True)
class RecipeCase(Case):
    recipe: Recipe
    pick: Pick

    @cached_property
    def id(self) -> str:
        """Picks that differ only in a choice that their program does not use are one case."""
        program = self.program
        tensors = [(list(tensor.shape), str(tensor.dtype)) for tensor in program.inputs.values()]
        return short_hash(program.body, program.twin, program.layouts, tensors, self.mesh, self.placements, self.seed)

    def stored(self) -> Cases:
        return Cases(subject=self.subject, cases=[{"id": self.id, "pick": self.pick, "seed": self.seed}])

    @property
    def labels(self) -> list[str]:
        labels = super().labels or ["()"]
        return [f"{self.program.title}: {labels[0]}", *labels[1:]] if self.program.title else labels

    @property
    def size(self) -> int:
        return super().size + 100 * len(self.program.body)

    def _with(self, **changed: int) -> "RecipeCase | None":
        case = self.recipe.case(self.pick | changed, self.seed)
        return case if case and case.id != self.id else None

    def simpler(self, device: str) -> Iterator[Callable[[], Case | None]]:
        for first in range(3):
            for name in (name for name, position in self.pick.items() if position > first):
                yield lambda name=name, first=first: self._with(**{name: first})  # type: ignore[misc]

    def neighbour(self, rng: random.Random) -> Case | None:
        names = rng.sample(list(self.pick), rng.choice([1, 2]))
        return self._with(**{name: rng.randrange(len(self.recipe.choices[name])) for name in names})
