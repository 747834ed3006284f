"""How many ops each of DTensor's registries holds: `validate --report`."""

from collections import defaultdict

from rich.console import Console
from rich.table import Table

from shardbot_validator.protocol.results import Registry


def print_registry(registry: Registry, console: Console, *, listing: bool) -> None:
    ops = defaultdict(list)
    for op, rule in registry.rules.items():
        if rule.kind:
            ops[rule.kind].append(op)
    registered = {op for own in ops.values() for op in own}
    table = Table("Registered as", "Overloads", box=None)
    for kind, own in sorted(ops.items()):
        table.add_row(kind, str(len(own)))
    table.add_row("Total", str(len(registered)))
    ops["decomposition only"] = [op for op in registry.decomposed if op not in registered]
    table.add_row("decomposition only", str(len(ops["decomposition only"])))
    console.print(table)
    for kind, own in ops.items() if listing else ():
        console.print(f"\n{kind} ({len(own)}):", *(f"  {op}" for op in own), sep="\n", markup=False, highlight=False)
