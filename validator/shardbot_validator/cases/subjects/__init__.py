"""The subjects that are not ops. Each is a recipe: some choices, and the program that one pick of them gives."""

from shardbot_validator.cases.subjects import (
    checkpoints,
    compiling,
    creation,
    gradients,
    memory_layouts,
    own_rules,
    parallel_loss,
    randomness,
    redistribution,
    styles,
)
from shardbot_validator.cases.subjects.recipes import Recipe

RECIPES: dict[str, Recipe] = {
    recipe.subject: recipe
    for recipe in (
        redistribution.REDISTRIBUTE,
        creation.DISTRIBUTE_TENSOR,
        creation.FROM_LOCAL,
        creation.FACTORIES,
        checkpoints.CHECKPOINT,
        gradients.GRADIENTS,
        gradients.LOCAL_MAP,
        memory_layouts.LAYOUTS,
        compiling.COMPILE,
        styles.STYLES,
        parallel_loss.LOSS_PARALLEL,
        own_rules.REGISTER_SHARDING,
        own_rules.SELF_TEST,
        randomness.RANDOM,
    )
}
