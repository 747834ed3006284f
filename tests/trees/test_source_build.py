"""A real editable install by scikit-build-core, as PyTorch's is, of a small package that has torch's name."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from shardbot.runner.host import Host
from shardbot.runner.server import TaskFailed, start_server
from shardbot.trees.overlay import Build, lay_out
from shardbot_validator.protocol.tasks import DigestLoaded, Task

RULE, ADDED = "torch/distributed/tensor/rule.py", "torch/distributed/tensor/added.py"
PROJECT = {
    "pyproject.toml": """
[project]
name = "torch"
version = "0.1"
[tool.scikit-build]
wheel.packages = ["torch"]
""",
    "CMakeLists.txt": """
cmake_minimum_required(VERSION 3.18)
project(small LANGUAGES C)
find_package(Python COMPONENTS Interpreter Development.Module REQUIRED)
Python_add_library(_C MODULE module.c WITH_SOABI)
file(WRITE ${CMAKE_BINARY_DIR}/version.py "__version__ = '0.1'")
install(TARGETS _C DESTINATION torch)
install(FILES ${CMAKE_BINARY_DIR}/version.py DESTINATION torch)
""",
    "module.c": """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C", "compiled", -1, NULL};
PyMODINIT_FUNC PyInit__C(void) { return PyModule_Create(&module); }
""",
    "torch/__init__.py": "from torch import _C, version",
    "torch/_C/__init__.pyi": "",
    "torch/distributed/__init__.py": "",
    "torch/distributed/tensor/__init__.py": "",
    RULE: "whose = 'working tree'",
    ADDED: "whose = 'working tree'",
}


class Read(Task[str]):
    handler = "server.forking:pkgutil.resolve_name"
    in_server = True
    name: str


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    root = tmp_path_factory.mktemp("source-build")
    for path, text in PROJECT.items():
        (root / "checkout" / path).parent.mkdir(parents=True, exist_ok=True)
        (root / "checkout" / path).write_text(text)
    editable = "from scikit_build_core.build import build_editable; build_editable('..')"
    subprocess.run([sys.executable, "-P", "-c", editable], cwd=root / "checkout", check=True, capture_output=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root / "venv"], check=True)
    uv, python = shutil.which("uv", path=Path(sys.executable).parent), root / "venv/bin/python"
    subprocess.run([uv, "pip", "install", "--quiet", "--offline", "--python", python, *root.glob("*.whl")], check=True)
    return Build.of(str(python))


def test_the_base_and_the_head_each_load_their_own_files_and_the_builds_compiled_parts(build):
    assert len(build.torch_folders) == 2
    assert build.version == "0.1"
    digests = set()
    for whose in ("base", "head", "working tree"):
        with lay_out(build, {RULE: f"whose = {whose!r}".encode()}) as tree, start_server(tree, Host()) as server:
            assert server.run(Read("torch.distributed.tensor.rule:whose")) == whose
            assert server.run(Read("torch:_C.__doc__")) == "compiled"
            assert server.run(Read("torch:version.__version__")) == "0.1"
            digests.add(server.run(DigestLoaded([RULE]))[RULE])
    assert len(digests) == 3


def test_the_base_does_not_see_a_file_that_the_working_tree_adds(build):
    with lay_out(build, {}, deleted=[ADDED]) as tree, start_server(tree, Host()) as server:
        assert server.run(Read("torch.distributed.tensor.rule:whose")) == "working tree"
        with pytest.raises(TaskFailed, match="No module named"):
            server.run(Read("torch.distributed.tensor.added:whose"))
