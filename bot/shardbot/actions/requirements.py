"""Prints what `plan` and `publish` need installed: shardbot's own list, less what they never import."""

import importlib.metadata
import re

UNUSED = ("aiohttp", "dbos", "expecttest", "numpy", "sqlalchemy", "torch")

if __name__ == "__main__":
    for requirement in importlib.metadata.requires("shardbot") or ():
        if "extra ==" not in requirement and re.split(r"[^\w-]", requirement)[0] not in UNUSED:
            print(requirement)
