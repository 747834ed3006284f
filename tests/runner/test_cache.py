import inspect
import pkgutil

import pytest

from shardbot.runner.cache import Cache
from shardbot.runner.handlers import files_behind
from shardbot.trees.overlay import VALIDATOR
from shardbot_validator.protocol import tasks, xfails

TASKS = [
    task
    for module in (tasks, xfails)
    for task in vars(module).values()
    if getattr(task, "handler", None) and task.__module__ == module.__name__
]


def test_a_damaged_cache_entry_is_a_miss_and_trimming_keeps_the_limit(tmp_path):
    cache = Cache(tmp_path)
    cache.put("kept", [1])
    assert cache.get("kept") == [1]
    next(tmp_path.rglob("*.gz")).write_bytes(b"damaged")
    assert cache.get("kept") is None
    cache.trim(0)
    assert not list(tmp_path.rglob("*.gz"))


@pytest.mark.parametrize("task", TASKS)
def test_a_task_names_a_function_that_takes_its_fields(task):
    handler = pkgutil.resolve_name(f"shardbot_validator.{task.handler}")
    assert inspect.signature(handler).parameters.keys() == set(task.__match_args__)


def test_a_cache_depends_on_all_that_its_task_imports_or_loads_by_name():
    behind = {str(file.relative_to(VALIDATOR)) for file in files_behind(tasks.PlanCases.handler)}
    assert {"cases/planning.py", "cases/values.py", "cases/subjects/styles.py", "internals/ops.py"} <= behind
    assert "checks/judging.py" not in behind


def test_a_handler_that_has_moved_cannot_key_a_cache():
    with pytest.raises(FileNotFoundError):
        files_behind("cases.gone:plan")
