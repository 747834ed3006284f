"""Says how a tree imports the file or module of `--load`: by its module name, as a repro will."""

import os
from pathlib import Path

from shardbot.errors import UsageError
from shardbot_validator.protocol.tasks import ImportLibrary


def importing(typed: str) -> ImportLibrary:
    """Raises UsageError unless `typed` is a Python file, a package's folder, or could be a module's name."""
    path, start = Path(typed).expanduser().absolute(), Path.cwd()
    file = path / "__init__.py" if path.is_dir() else path
    # The server runs in a folder of its own, where a relative PYTHONPATH means nothing.
    others = [str(start / folder) for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    relative = [folder for folder in others if folder not in os.environ["PYTHONPATH"].split(os.pathsep)]
    if not (file.is_file() and file.suffix == ".py"):
        if typed.endswith(".py") or file.is_file() or not all(part.isidentifier() for part in typed.split(".")):
            raise UsageError(f"--load: {typed} is neither a Python file nor the name of a module")
        return ImportLibrary(typed, [str(start), *relative], None, str(start))
    file = Path(os.path.normpath(file))
    folder, parts = file.parent, [] if file.stem == "__init__" else [file.stem]
    if "." in file.stem:
        raise UsageError(f"--load: Python cannot import {file.name}, which has a dot in its name")
    while (folder / "__init__.py").is_file():
        folder, parts = folder.parent, [folder.name, *parts]
    return ImportLibrary(".".join(parts), [str(folder), *relative], str(file), str(start))
