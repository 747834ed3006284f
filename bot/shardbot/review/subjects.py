"""The subjects that a review can check, and how much each is worth checking."""

from collections.abc import Iterable
from dataclasses import dataclass

from shardbot.errors import UsageError
from shardbot.options import Options
from shardbot.review.catalog import Catalog
from shardbot.review.library import own_ops
from shardbot.review.names import Selection, Vocabulary
from shardbot.runner.validator import Validator
from shardbot_validator.names import family
from shardbot_validator.report.rules import SourceLine
from shardbot_validator.results import Registry
from shardbot_validator.scope import Scope
from shardbot_validator.subjects import OPERATIONS, Workload

_FUNCTIONAL = Workload(cases=720)
_POINTWISE_OR_VARIANT = Workload(cases=288)
_POINTWISE_VARIANT = Workload(cases=96)
"""In-place, `out=` and foreach overloads share the functional overload's rule."""
_DECOMPOSED = Workload(cases=168, milliseconds=40)
"""DTensor derives its rule anew for each call, at great cost."""
_AS_THE_PEER = Workload(cases=1_000_000, step=1_000_000)


def is_variant(op: str) -> bool:
    """By name, an in-place, `out=` or foreach overload."""
    _, name, overload = op.split(".")
    return name.endswith("_") or "_foreach_" in name or "out" in overload or overload == "grad_input"


@dataclass(frozen=True)
class Subject:
    """An op or an operation of DTensor's, and where its rule is."""

    name: str
    workload: Workload
    source: SourceLine | None = None
    rule_name: str = ""
    """Shared by the subjects that one edit would fix."""

    @property
    def cases_once_registered(self) -> int:
        """A rule that an op lacks must survive all the cases that the op would get with it."""
        return (_FUNCTIONAL if self.workload is _DECOMPOSED else self.workload).cases


class Subjects:
    def __init__(self, options: Options, *registries: Registry) -> None:
        """The head's registry comes last."""
        self._registries, self._profile = registries, options.profile
        self.registered = {op for registry in registries for op, rule in registry.rules.items() if rule.kind}
        self._pointwise = {family(op) for registry in registries for op in registry.pointwise if not is_variant(op)}
        self._tagged = {op for registry in registries for op in registry.pointwise}
        self.unused = registries[-1].library.unused
        self._composite = set(registries[-1].composite)
        self._need_cuda = {op for registry in registries for op in registry.need_cuda}

    def _workload(self, op: str) -> Workload:
        if op in self._need_cuda:
            return Workload(cases=_POINTWISE_OR_VARIANT.cases, needs_cuda=True)
        if self._profile == "pytorch":
            return _AS_THE_PEER
        if op not in self.registered or op in self._composite:
            return _DECOMPOSED
        if is_variant(op):
            return _POINTWISE_VARIANT if family(op) in self._pointwise else _POINTWISE_OR_VARIANT
        return _POINTWISE_OR_VARIANT if op in self._tagged else _FUNCTIONAL

    def __getitem__(self, name: str) -> Subject:
        if name in OPERATIONS:
            return Subject(name, OPERATIONS[name], rule_name=name)
        if own := self._registries[-1].library.rules.get(name):
            return Subject(name, self._workload(name), own, f"{own.path}:{own.line}")
        for registry in reversed(self._registries):
            if (rule := registry.rules.get(name)) and rule.function is not None:
                function = registry.definitions[rule.function]
                is_shared_by_strangers = "<" in function.name  # A lambda, or made by a factory.
                source = (
                    SourceLine(function.path, function.entry or function.line)
                    if registry is self._registries[-1]
                    else None
                )
                return Subject(
                    name, self._workload(name), source, family(name) if is_shared_by_strangers else function.name
                )
        return Subject(name, self._workload(name), rule_name=family(name))

    def decomposed(self, catalog: Catalog) -> set[str]:
        """The ops that the first tree checks through a decomposition: sampled ones with no rule, and composite ones."""
        registry = self._registries[0]
        ruled = {op for op, rule in registry.rules.items() if rule.kind}
        sampled = catalog.sampled.keys() - ruled
        return sampled.intersection(registry.decomposed) | (sampled | ruled).intersection(registry.composite)

    def everything(self, catalog: Catalog) -> set[str]:
        ops = (self.registered | self.decomposed(catalog)).intersection(self._registries[-1].overloads)
        return ops if self._profile == "pytorch" else ops | OPERATIONS.keys()

    def named(self, options: Options, catalog: Catalog) -> Selection:
        if not options.load:
            return self._in_torch(options.ops, options, catalog)
        typed = [
            name.strip() for names in options.ops for name in ([names] if names == options.load else names.split(","))
        ]
        own = {name: own_ops(name, options.load, self._registries[-1].library) for name in typed if name}
        others = [name for name, ops in own.items() if not ops]
        selection = self._in_torch(others, options, catalog) if others else Selection()
        selection.ops |= {op: name for ops in own.values() for op, name in ops.items()}
        return selection

    def _in_torch(self, names: Iterable[str], options: Options, catalog: Catalog) -> Selection:
        return Vocabulary(
            opinfos=catalog.opinfos,
            overloads=self._registries[-1].overloads,
            registered=sorted(self.registered),
            named_by=catalog.ops_named_by,
            with_variants=options.profile == "default",
        ).select(names)


def scope_of(options: Options) -> Scope:
    return Scope(
        profile=options.profile,
        dtype=options.dtype,
        world_size=options.world_size,
        max_samples=options.max_samples,
        seed=options.seed,
    )


def gpu_to_use(options: Options, validator: Validator) -> str | None:
    """Its name, or None to run on the CPU alone."""
    name = None if options.device == "cpu" else validator.gpu_name()
    if options.device == "cuda" and not name:
        raise UsageError(f"the device is cuda, but torch {validator.tree.build.version} sees no GPU")
    return name
