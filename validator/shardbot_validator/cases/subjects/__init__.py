"""The subjects that are not ops. Each is a recipe: some choices, and the program that one pick of them gives."""

import pkgutil
from dataclasses import replace

from shardbot_validator.cases.subjects.own_rules import PLANTED_RULE
from shardbot_validator.cases.subjects.recipes import Recipe
from shardbot_validator.protocol.subjects import OPERATIONS, SELF_TEST

_WRITTEN = {name: pkgutil.resolve_name(f"{__name__}.{workload.recipe}") for name, workload in OPERATIONS.items()}
RECIPES: dict[str, Recipe] = {
    name: replace(recipe, subject=name) for name, recipe in (_WRITTEN | {SELF_TEST: PLANTED_RULE}).items()
}
