"""The subjects that are not ops. Each is a recipe: some choices, and the program that one pick of them gives."""

import pkgutil
from dataclasses import replace

from shardbot_validator.cases.subjects.own_rules import PLANTED_RULE
from shardbot_validator.cases.subjects.recipes import Recipe
from shardbot_validator.protocol.subjects import OPERATIONS, SELF_TEST


class _Recipes(dict[str, Recipe]):
    """Imports a recipe when it is first used, so that a review pays only for its own subjects."""

    def __missing__(self, name: str) -> Recipe:
        written = PLANTED_RULE if name == SELF_TEST else pkgutil.resolve_name(f"{__name__}.{OPERATIONS[name].recipe}")
        return self.setdefault(name, replace(written, subject=name))


RECIPES = _Recipes()
