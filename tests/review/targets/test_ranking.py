import sys
from dataclasses import replace

import pytest

from shardbot.review.change.coverage import Coverage
from shardbot.review.change.statements import read_source
from shardbot.review.planning.subjects import Origin, Subject
from shardbot.review.targets import ranking
from shardbot.review.targets.index import Index
from shardbot.trees.overlay import Build
from shardbot_validator.protocol.results import Registry
from shardbot_validator.protocol.subjects import OPERATIONS
from tests.review.sources import PATH, SOURCE, edits


def aimed(head):
    """The index says that one subject takes the branch, one does not, and one never calls the function."""
    keys = [statement.key for statement in read_source(SOURCE.encode()).functions["clip"].statements]
    index = Index(keys, {"dtensor.gradients": ["9", "7"], "dtensor.layouts": ["9"], "dtensor.compile": ["0"]})
    subjects = {name: Subject(name, OPERATIONS[name], Origin(name)) for name in index.steps}
    fields = dict.fromkeys(Registry.__dataclass_fields__, ())
    change = edits(head)
    targets = ranking.by_index(change.all, change, index, subjects, Registry(**fields), lambda: set(subjects))
    return {target.subject.name: (target.closeness == 1, target.order) for target in targets}


def test_only_the_steps_that_execute_an_edit_are_aimed_at():
    assert aimed(SOURCE.replace("return LIMIT", "return 0")) == {"dtensor.gradients": (True, [1])}


def test_new_code_is_approached_through_the_statement_before_it():
    assert aimed(SOURCE.replace("log(x)\n", "log(x)\n        x += 1\n")) == {"dtensor.gradients": (False, [1])}


@pytest.mark.parametrize(("area", "is_run"), [(PATH, True), (f"{PATH}:clip", True), (f"{PATH}:other", False)])
def test_a_subject_with_an_area_runs_only_for_an_edit_there(monkeypatch, area, is_run):
    name = "dtensor.fsdp"
    monkeypatch.setattr(ranking, "OPERATIONS", {name: replace(OPERATIONS[name], area=(area,))})
    change = edits(SOURCE.replace("return LIMIT", "return 0"))
    subjects = {name: Subject(name, OPERATIONS[name], Origin(name))}
    assert len(list(ranking.by_area(Coverage(change, change.all), subjects))) == is_run


def test_each_function_that_an_area_names_is_in_torch():
    code = Build.of(sys.executable).checked_code
    named = {place.partition(":")[::2] for load in OPERATIONS.values() for place in load.area if ":" in place}
    functions = {path: read_source(code[path]).functions for path, _ in named}
    assert {(path, start) for path, start in named if not any(f.startswith(start) for f in functions[path])} == set()
