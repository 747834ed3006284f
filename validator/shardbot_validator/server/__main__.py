"""`python -m shardbot_validator.server TREE SOURCES`: the tree's root, and the build's folder of Python sources."""

import sys
from pathlib import Path

from shardbot_validator.server import finder
from shardbot_validator.server.forking import serve

finder.install(Path(sys.argv.pop(1)), Path(sys.argv.pop(1)))
serve()
