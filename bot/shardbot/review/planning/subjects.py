"""The subjects that a review can check, and how much each is worth checking."""

from collections.abc import Iterable
from dataclasses import dataclass

from shardbot.options import Options
from shardbot.review.planning.library import own_ops
from shardbot.review.planning.names import Selection, Vocabulary
from shardbot.review.planning.samples import Samples
from shardbot_validator.protocol.names import family
from shardbot_validator.protocol.report.findings import SourceLine
from shardbot_validator.protocol.results import Registry
from shardbot_validator.protocol.subjects import OPERATIONS, Workload

_FUNCTIONAL = Workload(cases=2400, step=12)
_POINTWISE_OR_VARIANT = Workload(cases=480, step=6)
_POINTWISE_VARIANT = Workload(cases=120, step=4)
"""In-place, `out=` and foreach overloads share the functional overload's rule."""
_DECOMPOSED = Workload(cases=168, step=6, milliseconds=60, is_derived=True)
_STOOD_IN_FOR = Workload(cases=600, step=12, milliseconds=24, has_a_stand_in=True)
_NEEDING_CUDA = Workload(cases=288, needs_cuda=True)
_EVERY_SAMPLE = Workload(cases=1_000_000, step=1_000_000)


def is_variant(op: str) -> bool:
    """By name, an in-place, `out=` or foreach overload."""
    _, name, overload = op.split(".")
    return name.endswith("_") or "_foreach_" in name or "out" in overload or overload == "grad_input"


@dataclass(frozen=True)
class Origin:
    """What one edit would fix. Findings that share it share an id, so that one bug is one entry."""

    name: str
    source: SourceLine | None = None
    is_one_edit: bool = False
    """Otherwise it is a whole function, which may hold several bugs."""


@dataclass(frozen=True)
class Subject:
    """An op or an operation of DTensor's."""

    name: str
    workload: Workload
    origin: Origin
    """Its rule."""

    @property
    def cases_once_registered(self) -> int:
        """A rule that an op lacks must survive all the cases that the op would get with it."""
        return (_FUNCTIONAL if self.workload is _DECOMPOSED else self.workload).cases


class Subjects:
    def __init__(self, options: Options, *registries: Registry) -> None:
        """The head's registry comes last."""
        self._registries, self._profile = registries, options.scope.profile
        self.registered = {op for registry in registries for op, rule in registry.rules.items() if rule.kind}
        self._pointwise = {family(op) for registry in registries for op in registry.pointwise if not is_variant(op)}
        self._tagged = {op for registry in registries for op in registry.pointwise}
        self.unused = registries[-1].library.unused
        self._composite = set(registries[-1].composite)
        self._need_cuda = {op for registry in registries for op in registry.need_cuda}
        self._stood_in_for = set(registries[-1].stood_in_for)

    def _workload(self, op: str) -> Workload:
        if op in self._need_cuda:
            return _NEEDING_CUDA
        if not self._profile.varies_samples:
            return _EVERY_SAMPLE
        if op in self._stood_in_for:
            return _STOOD_IN_FOR
        if op not in self.registered or op in self._composite:
            return _DECOMPOSED
        if is_variant(op):
            return _POINTWISE_VARIANT if family(op) in self._pointwise else _POINTWISE_OR_VARIANT
        return _POINTWISE_OR_VARIANT if op in self._tagged else _FUNCTIONAL

    def _origin(self, op: str) -> Origin:
        if own := self._registries[-1].library.rules.get(op):
            return Origin(f"{own.path}:{own.line}", own)
        for registry in reversed(self._registries):
            if (rule := registry.rules.get(op)) and rule.function is not None:
                function = registry.definitions[rule.function]
                is_shared_by_strangers = "<" in function.name  # A lambda, or made by a factory.
                at_head = SourceLine(function.path, function.entry or function.line)
                name = family(op) if is_shared_by_strangers else function.name
                return Origin(name, at_head if registry is self._registries[-1] else None)
        return Origin(family(op))

    def __getitem__(self, name: str) -> Subject:
        if name in OPERATIONS:
            return Subject(name, OPERATIONS[name], Origin(name))
        return Subject(name, self._workload(name), self._origin(name))

    def decomposed(self, samples: Samples) -> set[str]:
        """The ops that the first tree checks through a decomposition: sampled ones with no rule, and composite ones."""
        registry = self._registries[0]
        ruled = {op for op, rule in registry.rules.items() if rule.kind}
        sampled = samples.sampled.keys() - ruled
        return sampled.intersection(registry.decomposed) | (sampled | ruled).intersection(registry.composite)

    def everything(self, samples: Samples) -> set[str]:
        ops = (self.registered | self.decomposed(samples)).intersection(self._registries[-1].overloads)
        return ops | OPERATIONS.keys() if self._profile.goes_beyond_opinfo else ops

    def named(self, options: Options, samples: Samples) -> Selection:
        if not options.load:
            return self._in_torch(options.ops, samples)
        typed = [
            name.strip() for names in options.ops for name in ([names] if names == options.load else names.split(","))
        ]
        own = {name: own_ops(name, options.load, self._registries[-1].library) for name in typed if name}
        others = [name for name, ops in own.items() if not ops]
        selection = self._in_torch(others, samples) if others else Selection()
        selection.ops |= {op: name for ops in own.values() for op, name in ops.items()}
        return selection

    def _in_torch(self, names: Iterable[str], samples: Samples) -> Selection:
        return Vocabulary(
            opinfos=samples.opinfos,
            overloads=self._registries[-1].overloads,
            registered=sorted(self.registered),
            named_by=samples.ops_named_by,
            with_variants=self._profile.goes_beyond_opinfo,
        ).select(names)
