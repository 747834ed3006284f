"""The parts of the self-test that only a tree can do. The bot takes its two cases through every stage."""

from shardbot_validator.cases import planning
from shardbot_validator.cases.ops.recording import prove_backward_is_recorded
from shardbot_validator.cases.subjects import RECIPES
from shardbot_validator.internals import Moved
from shardbot_validator.internals.dtensor import rule_kinds
from shardbot_validator.protocol.results import Cases
from shardbot_validator.protocol.subjects import SELF_TEST

# A PR may drop a rule or two. Where many of these have none, the table that held them is no longer seen.
_COMMON_OPS = (
    *("add.Tensor", "mul.Tensor", "relu.default", "mm.default", "bmm.default", "sum.dim_IntList", "amax.default"),
    *("view.default", "permute.default", "cat.default", "slice.Tensor", "_softmax.default", "embedding.default"),
)
_MOST_WITHOUT_A_RULE = 2


def prove_basics() -> None:
    prove_backward_is_recorded()
    ruled = {str(op) for op in rule_kinds()}
    unseen = [op for op in _COMMON_OPS if f"aten.{op}" not in ruled]
    if len(unseen) > _MOST_WITHOUT_A_RULE:
        raise Moved(f"the table with the rules of {', '.join(unseen[:3])} and others is gone")


def plan() -> Cases:
    return planning.store(SELF_TEST, filter(None, (RECIPES[SELF_TEST].case({"is_wrong": at}) for at in (0, 1))))
