"""Builds and plans cases in this process."""

import itertools

from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.cases.ops.case import OpCase
from shardbot_validator.cases.ops.placing import op_cases
from shardbot_validator.cases.ops.programs import Variant, build_program
from shardbot_validator.cases.ops.selection import Selector
from shardbot_validator.internals.ops import overload
from shardbot_validator.protocol.placement import Mesh, parse
from shardbot_validator.protocol.scope import Scope


def program(op, **given):
    return build_program(Variant(Call(op, given)), "cpu")[0]


def case(op, placements, mesh=(2,), **given):
    placed = tuple(map(parse, placements))
    return OpCase(subject=str(op), program=program(op, **given), mesh=Mesh(mesh), placements=placed)


def planned(op, *recorded, count=720, **scope):
    selector = Selector(overload(str(op)), list(recorded), Scope(**scope), "cpu")
    return list(itertools.islice(op_cases(selector, Scope(**scope)), count))
