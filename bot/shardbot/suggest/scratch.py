"""Registers strategies in a scratch tree, and checks them there as any other rule is."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from shardbot.errors import UsageError
from shardbot.options import Options
from shardbot.review.diff import diff_change
from shardbot.review.validate import validate_ops
from shardbot.runner.host import Host
from shardbot.runner.library import importing
from shardbot.suggest.source import function_name, module_of, reference, schema_info
from shardbot.suggest.strategy import Strategy
from shardbot.trees.changes import Change
from shardbot.trees.overlay import Build
from shardbot_validator.protocol.checked_code import DTENSOR
from shardbot_validator.protocol.report import Report

_PACKAGE, _MODULE = f"{DTENSOR}_ops/__init__.py", f"{DTENSOR}_ops/_suggested.py"
_ADD_ROWS = """
def _add_rows(op, more, needed):
    from dataclasses import replace
    from torch.distributed.tensor._api import DTensor

    propagator = DTensor._op_dispatcher.sharding_propagator
    own = propagator.op_single_dim_strategy_funcs[op]
    had = propagator.op_to_schema_info_for_single_dim_strategy.get(op) or RuntimeSchemaInfo()
    both = RuntimeSchemaInfo(
        min(had.static_argnum, needed.static_argnum),
        sorted({*(had.static_kwargkey or ()), *(needed.static_kwargkey or ())}) or None,
        had.needs_pytree or needed.needs_pytree,
    )
    propagator.register_single_dim_op_strategy(op, replace(own, func=lambda *it: [*own(*it), *more(*it)]), both)
"""
_BESIDE_A_LIBRARY = """\
import importlib, sys
sys.path[:0] = {folders!r}
_library = importlib.import_module({module!r})
if hasattr(_library, "examples"):
    examples = _library.examples
"""


def with_strategies(checkout: Change | None, strategies: Sequence[Strategy], host: Host) -> Change:
    """From the checkout as it is, or the installed torch, to the same with the strategies in DTensor."""
    files = dict(checkout.head) if checkout else Build.of(host.python).checked_code
    added = [
        f"_add_rows({reference(s.op)}, {function_name(s)}, {schema_info(s)})"
        for s in strategies
        if s.form == "more rows"
    ]
    # After the other rules, and before DTensor passes each on to its op's variants.
    imports = list(re.finditer(rb"(?m)^from \.\w+ import \*.*\n", package := files.get(_PACKAGE, b"")))
    if not imports:
        raise UsageError(f"{_PACKAGE} is not laid out as expected, so no strategy can be registered there")
    edited = {
        _PACKAGE: package[: imports[-1].end()] + b"from . import _suggested\n" + package[imports[-1].end() :],
        _MODULE: module_of(strategies, [_ADD_ROWS, *added] if added else []).encode(),
    }
    return Change(
        base_commit=checkout.base_commit if checkout else "",
        head_commit=None,
        base=files,
        head=files | edited,
        changed=tuple(edited),
        base_is_merged=False,
    )


def check(checkout: Change | None, strategies: Sequence[Strategy], options: Options, host: Host) -> Report:
    """The strategies are all for a library's ops, or none is."""
    ops = tuple(dict.fromkeys(op for strategy in strategies for op in (strategy.op, *strategy.variants)))
    options = replace(options, ops=ops, incorrect_only=True, xfails=options.xfails and bool(checkout))
    if strategies[0].form != "register_sharding":
        return diff_change(with_strategies(checkout, strategies, host), replace(options, load=None), host)
    library = importing(options.load or "")
    with tempfile.TemporaryDirectory(prefix="shardbot-suggest-") as scratch:
        file = Path(scratch, "shardbot_suggested.py")
        file.write_text(_BESIDE_A_LIBRARY.format(**vars(library)) + module_of(strategies), encoding="utf-8")
        return validate_ops(checkout, replace(options, load=str(file), backward=False, xfails=False), host)
