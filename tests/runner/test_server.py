import sys

import pytest

from shardbot.runner.host import Host
from shardbot.runner.server import TaskFailed, start_server
from shardbot.trees.overlay import Build, lay_out
from shardbot_validator.protocol.tasks import Task


class Run(Task[list[str]]):
    """Runs a script in the tree's folder, through a module that the server has imported."""

    handler = "server.forking:pkgutil.resolve_name"
    name: str


@pytest.fixture
def run():
    with lay_out(Build.of(sys.executable), {}) as tree, start_server(tree, Host()) as server:
        written = []

        def run(source, **limits):
            written.append(name := f"script{len(written)}")
            (tree.root / f"{name}.py").write_text(source)
            return server.run(Run(f"{name}:result"), **limits)

        yield run


def test_a_task_that_allocates_without_end_is_stopped_and_the_next_one_runs(run):
    with pytest.raises(TaskFailed, match="used more than 100 MiB") as stopped:
        run("held = [b'x' * 2**20 for _ in range(1000)]\nwhile held: pass", memory_mib=100)
    assert stopped.value.kind == "out of memory"
    assert run("result = ['next']") == ["next"]


def test_a_task_that_dies_in_a_call_is_repeated_without_it(run):
    source = """
import os
from shardbot_validator.server.crashes import may_try
result = [call if call != "b" else os.abort() for call in "abc" if may_try(call)]
"""
    assert run(source) == ["a", "c"]


def test_a_task_that_stalls_is_tried_once_more(run, tmp_path):
    source = f"""
import pathlib, time
if not (first := pathlib.Path({str(tmp_path / "first")!r})).exists():
    first.touch()
    time.sleep(1000)
result = ["second"]
"""
    assert run(source, cpu_seconds=1) == ["second"]
