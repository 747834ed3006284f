import sys
from dataclasses import replace

import pytest

from shardbot.review.change.coverage import Coverage
from shardbot.review.change.statements import read_source
from shardbot.review.planning.subjects import Origin, Subject
from shardbot.review.targets import ranking
from shardbot.trees.overlay import Build
from shardbot_validator.protocol.results import Registry
from shardbot_validator.protocol.subjects import OPERATIONS
from tests.review.sources import PATH, SOURCE, edits


def subjects():
    return {name: Subject(name, workload, Origin(name)) for name, workload in OPERATIONS.items()}


@pytest.mark.parametrize(
    ("statement", "names"),
    [("guard_or_false(x)", {"dtensor.compile"}), ("rng_tracker(x)", {"dtensor.random"}), ("operand(x)", set())],
)
def test_the_words_of_an_edit_call_the_subject_that_is_about_them(statement, names):
    change = edits(SOURCE.replace("log(x)", statement))
    assert {target.subject.name for target in ranking.by_words(Coverage(change, change.all), subjects())} == names


def test_the_words_of_a_new_function_that_nothing_calls_call_no_subject():
    change = edits(SOURCE + "\n\ndef helper(x):\n    return guard_or_false(x)\n")
    assert change.all
    assert not list(ranking.by_words(Coverage(change, change.all), subjects()))


@pytest.mark.parametrize(("caller", "is_scouted"), [("unused", False), ("clip", True)])
def test_no_scout_looks_for_a_new_function_that_only_new_ones_call(caller, is_scouted):
    added = "\n\ndef helper():\n    return 1\n\n\ndef unused():\n    pass\n"
    head = (SOURCE + added).replace({"unused": "pass", "clip": "log(x)"}[caller], "helper()")
    change, registry = edits(head), Registry(**dict.fromkeys(Registry.__dataclass_fields__, ()))
    in_helper = [edit for edit in change.all if edit.function == "helper"]
    coverage = Coverage(change, in_helper)
    assert bool(ranking.untied(coverage, registry, registry)) == is_scouted


@pytest.mark.parametrize(("area", "is_run"), [(PATH, True), (f"{PATH}:clip", True), (f"{PATH}:other", False)])
def test_a_subject_with_an_area_runs_only_for_an_edit_there(monkeypatch, area, is_run):
    name = "dtensor.fsdp"
    monkeypatch.setattr(ranking, "OPERATIONS", {name: replace(OPERATIONS[name], area=(area,))})
    change = edits(SOURCE.replace("return LIMIT", "return 0"))
    assert len(list(ranking.by_area(Coverage(change, change.all), subjects()))) == is_run


def test_each_function_that_an_area_names_is_in_torch():
    code = Build.of(sys.executable).checked_code
    named = {place.partition(":")[::2] for load in OPERATIONS.values() for place in load.area if ":" in place}
    functions = {path: read_source(code[path]).functions for path, _ in named}
    assert {(path, start) for path, start in named if not any(f.startswith(start) for f in functions[path])} == set()
