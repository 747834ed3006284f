"""What `validate` and `diff` share in setting up a run: the device, the scope and the named ops."""

from collections.abc import Iterable
from dataclasses import replace

from shardbot.errors import UsageError
from shardbot.options import Options
from shardbot.review.catalog import Catalog
from shardbot.review.names import Selection, Vocabulary
from shardbot_validator.report.rules import OpResult
from shardbot_validator.results import Registry
from shardbot_validator.scope import Scope


def scope_of(options: Options, registry: Registry) -> Scope:
    if options.device == "cuda" and not registry.gpu:
        raise UsageError(f"the device is cuda, but torch {registry.torch} sees no GPU")
    return Scope(
        profile=options.profile,
        device="cuda" if registry.gpu and options.device != "cpu" else "cpu",
        dtype=options.dtype,
        world_size=options.world_size,
        max_samples=options.max_samples,
        incorrect_only=options.incorrect_only,
        seed=options.seed,
    )


def scope_for(op: str, scope: Scope, registry: Registry) -> Scope:
    has_rule = op in registry.rules and registry.rules[op].kind is not None
    return replace(scope, decomposed=scope.profile == "default" and (not has_rule or op in registry.composite))


def device_name(scope: Scope, registry: Registry) -> str:
    return registry.gpu if scope.device == "cuda" and registry.gpu else "cpu"


def registered(*registries: Registry) -> set[str]:
    return {op for registry in registries for op, rule in registry.rules.items() if rule.kind}


def decomposed(catalog: Catalog, registry: Registry) -> set[str]:
    """The ops that are checked through a decomposition: sampled ones with no rule, and composite ones."""
    ruled = registered(registry)
    sampled = catalog.all_ops() - ruled
    return sampled.intersection(registry.decomposed) | (sampled | ruled).intersection(registry.composite)


def select_named(options: Options, catalog: Catalog, *registries: Registry) -> Selection:
    return Vocabulary(
        opinfos=catalog.opinfos,
        overloads=registries[-1].overloads,
        registered=sorted(registered(*registries)),
        named_by=catalog.ops_named_by,
        with_variants=options.profile == "default",
    ).select(options.ops)


def rows_for_empty(names: Iterable[str]) -> list[OpResult]:
    return [OpResult(op=name, not_checked="its samples make no aten call to check", required_by=name) for name in names]


def crash_notes(crashes: dict[str, int]) -> list[str]:
    return [
        f"{op}: {count} of its calls crashed the process and were not checked."
        for op, count in sorted(crashes.items())
        if count
    ]


def in_part(ops: Iterable[str], options: Options) -> list[str]:
    index, parts = options.part
    ordered = list(ops)
    mine = set(sorted(ordered)[index::parts])
    return [op for op in ordered if op in mine]
