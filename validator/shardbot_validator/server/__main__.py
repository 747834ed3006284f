"""`python -m shardbot_validator.server TREE SOURCES`: the tree's root, and the build's folder of Python sources."""

import sys
from pathlib import Path

import shardbot_validator

shardbot_validator.__path__[:] = [str(Path(shardbot_validator.__file__).resolve().parent)]
sys.dont_write_bytecode = not sys.pycache_prefix  # The build is never written to.

from shardbot_validator.server import finder, forking  # noqa: E402

finder.install(Path(sys.argv.pop(1)), Path(sys.argv.pop(1)))
forking.serve()
