"""The subjects that are not ops, on one tree that has a fault planted for several of them."""

import contextlib
import os
import sys

import pytest

from shardbot.options import Options
from shardbot.review.running.self_test import self_test
from shardbot.review.running.trees import Trees, one_tree
from shardbot.runner.host import Host
from shardbot.trees.changes import Change
from shardbot.trees.overlay import Build
from shardbot_validator.cases.subjects import RECIPES
from shardbot_validator.protocol.checked_code import DISTRIBUTED_CODE
from shardbot_validator.protocol.results import Symptom
from shardbot_validator.protocol.scope import Scope
from shardbot_validator.protocol.subjects import OPERATIONS
from shardbot_validator.protocol.tasks import Check, Confirm, Mutate, PlanCases, WriteUp

PLANTED = {
    "_api.py": "_normalize_placements_for_grad = tuple",
    "placement_types.py": """
_broadcast = mesh_broadcast
mesh_broadcast = lambda *args, group_src=0, **kwargs: _broadcast(*args, **kwargs)""",
    "parallel/style.py": """
ColwiseParallel._prepare_output_fn = staticmethod(lambda _, local, m, y, mesh: y.to_local() if local else y)""",
    "_random.py": "_calc_shard_linear_idx = lambda *args: 0",
    "experimental/_context_parallel/_attention.py": """
_step = _SDPAMerger.step
_SDPAMerger.step = lambda self, out, lse, partial: _step(self, out, 2 * lse, partial)""",
    "experimental/_context_parallel/_load_balancer.py": """
_indices = _PTRRLoadBalancer._generate_indices
_PTRRLoadBalancer._generate_indices = lambda self, restore=False: _indices(self)""",
    "_dtensor_spec.py": """
_equal = DTensorSpec._check_equals
DTensorSpec._check_equals = lambda a, b, skip_shapes=False: skip_shapes or _equal(a, b)""",
    "../fsdp/_fully_shard/_fsdp_collectives.py": """
_get_gradient_divide_factors = lambda *args: (None, None, ReduceOp.SUM, ReduceOp.SUM)""",
    "../device_mesh.py": """
_unflatten = DeviceMesh._unflatten
DeviceMesh._unflatten = lambda mesh, dim, sizes, names: _unflatten(mesh, dim, sizes[::-1], names[::-1])""",
    "../_functional_collectives.py": "permute_tensor = lambda tensor, *args: tensor",
    "../checkpoint/resharding.py": """
_overlap = _shards_get_overlap_region_wrt_saved_tensor
_shards_get_overlap_region_wrt_saved_tensor = lambda **shards: [(d, 0, *rest) for d, _, *rest in _overlap(**shards)]""",
}


@contextlib.contextmanager
def validator_with(planted):
    build = Build.of(sys.executable)
    paths = {os.path.normpath(f"torch/distributed/tensor/{name}"): text for name, text in planted.items()}
    files = {path: build.read(path) + f"\n{text}\n".encode() for path, text in paths.items()}
    change = Change(base_commit="", head_commit=None, base={}, head=files, changed=tuple(files))
    with one_tree(change, Options(), Host(), marked=DISTRIBUTED_CODE) as trees:
        yield trees.head


@pytest.fixture(scope="module")
def released():
    with validator_with({}) as validator:
        yield validator


@pytest.fixture(scope="module")
def faulty():
    with validator_with(PLANTED) as validator:
        yield validator


def first_cases(validator, subject, count):
    return validator.run(PlanCases({subject: count}, {}, Scope(), "cpu"))[subject].cases


def check(validator, cases):
    return validator.run(Check([cases], Scope(), [], True))[0]


def test_the_self_test_passes_with_its_speed_ups(released):
    assert (self_test(Trees(head=released, samples=[])), released.speed_ups) == (None, True)


@pytest.mark.parametrize("subject", OPERATIONS)
def test_each_subject_runs_and_the_repro_of_a_right_case_says_right(released, subject):
    cases = first_cases(released, subject, max(1, min(12, 2000 // OPERATIONS[subject].milliseconds)))
    checked = check(released, cases)
    assert [result.problem for result in checked.results if result.status in ("no result", "crashes")] == []
    area = tuple(place.partition(":")[0] for place in OPERATIONS[subject].area) or "torch/distributed/tensor/"
    assert any(line.startswith(area) for line in checked.executed)
    right = [case for case, result in zip(cases.cases, checked.results, strict=True) if result.is_right][:2]
    symptom = Symptom(problem="wrong values", is_one_of_several=True, relative_tolerance=1e-2, absolute_tolerance=1e-3)
    assert set(released.run(Confirm([(cases.only([case]), symptom) for case in right]))) == {"right"}


@pytest.mark.parametrize(
    ("subject", "count"),
    [
        ("dtensor.gradients", 60),
        ("dtensor.distribute_tensor", 30),
        ("dtensor.parallel_styles", 40),
        ("dtensor.compile", 36),
        ("dtensor.random", 4),
        ("dtensor.context_parallel", 4),
        ("dtensor.load_balancers", 8),
        ("dtensor.fsdp_precision", 6),
        ("dtensor.meshes", 50),
        ("dtensor.collectives", 40),
        ("dtensor.checkpoint_files", 6),
    ],
)
def test_a_planted_fault_is_found_and_its_repro_shows_it_there_alone(released, faulty, subject, count):
    cases = first_cases(released, subject, count)
    if subject == "dtensor.compile":  # Only the first case that calls a compiled function again.
        cases = cases.only([next(case for case in cases.cases if case["pick"]["scenario"] == 3)])
    results = zip(cases.cases, check(faulty, cases).results, check(released, cases).results, strict=True)
    wrong = next(case for case, head, base in results if head.status == "incorrect" and base.is_right)
    [[*_, witness]] = faulty.run(WriteUp([(cases.only([wrong]), 0)], True))
    fault = [(witness.case, witness.symptom)]
    assert (faulty.run(Confirm(fault)), released.run(Confirm(fault))) == (["mismatch"], ["right"])
    assert "shardbot" not in witness.repro


def simplest_but(subject, **choices):
    recipe = RECIPES[subject]
    return recipe.case(
        {name: values.index(choices[name]) if name in choices else 0 for name, values in recipe.choices.items()}
    ).stored()


def test_a_sum_in_place_of_the_mean_of_gradients_is_found(released, faulty):
    case = simplest_but("dtensor.fsdp")
    assert [check(tree, case).results[0].problem for tree in (faulty, released)] == ["wrong values", ""]


@pytest.mark.parametrize(
    ("subject", "choices", "gist"),
    [
        ("dtensor.meshes", {"use": "redistribute", "order": "reversed"}, "wrong values"),
        ("dtensor.parallel_layers", {"then": "a norm", "hands_on_pieces": True, "tokens": 5}, "wrong shape"),
        ("dtensor.fsdp", {"model": "branches that differ by rank"}, "wrong values"),
    ],
)
def test_a_fault_of_the_release_is_confirmed_and_is_the_same_on_each_run(released, subject, choices, gist):
    case = simplest_but(subject, **choices)
    [[witness]] = released.run(WriteUp([(case, 0)], True))
    assert (witness.gist, released.run(Confirm([(witness.case, witness.symptom)]))) == (gist, ["mismatch"])
    first, again = check(released, case.only(case.cases * 2)).results
    assert first.fingerprint == again.fingerprint


def test_mutants_are_new_cases_near_their_parent(released):
    parent = first_cases(released, "dtensor.redistribute", 1)
    mutants = released.run(Mutate(parent, 8, 0)).cases
    distances = {
        sum(value != parent.cases[0]["pick"][name] for name, value in case["pick"].items()) for case in mutants
    }
    assert len({case["id"] for case in mutants + parent.cases}) == 9
    assert distances <= {1, 2}
