"""How a written-up fault is put to real ranks, whoever starts them."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from shardbot_validator.protocol.results import Witness

Said = TypeVar("Said")


def try_each_form(
    faults: Sequence[Sequence[Witness]], ask: Callable[[list[Witness]], Sequence[Said]], *, until: Said
) -> list[list[tuple[Witness, Said]]]:
    """For each fault, what was said of its smallest form and then of the case as it was found.

    Shrinking may have led the simulation astray, or to an old fault.
    """
    tried: list[list[tuple[Witness, Said]]] = [[] for _ in faults]
    while due := [
        (own, forms[len(own)])
        for own, forms in zip(tried, faults, strict=True)
        if len(own) < len(forms) and not any(said == until for _, said in own)
    ]:
        for (own, form), said in zip(due, ask([form for _, form in due]), strict=True):
            own.append((form, said))
    return tried
