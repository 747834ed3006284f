"""Makes a tree's Python win over any finder, while what is compiled or generated still comes from the build.

An editable install puts a finder of its own first, which maps each module to the checkout whatever the path says.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType


def spec_from_later_finders(finder: object, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    later = sys.meta_path[sys.meta_path.index(finder) + 1 :]  # type: ignore[arg-type]
    return next(filter(None, (other.find_spec(name, path) for other in later)), None)


class TreeFinder:
    def __init__(self, package: Path, mirrored: Path) -> None:
        """`package` is the tree's folder, which stands for the build's folder of sources, `mirrored`."""
        self._package, self._mirrored = package, mirrored

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        top, *below = name.split(".")
        if top != self._package.name:
            return None
        place = self._package.joinpath(*below)
        if (own := place / "__init__.py").is_file():
            built = spec_from_later_finders(self, name, path)
            others = [
                at for at in getattr(built, "submodule_search_locations", None) or () if not self._is_mirrored(at)
            ]
            return spec_from_file_location(
                name, own, submodule_search_locations=list(dict.fromkeys([str(place), *others]))
            )
        if (own := place.with_name(f"{place.name}.py")).is_file():
            return spec_from_file_location(name, own)
        built = spec_from_later_finders(self, name, path)
        if built and built.origin and built.origin.endswith(".py") and self._is_mirrored(built.origin):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)  # This tree has deleted it.
        return built

    def _is_mirrored(self, path: str) -> bool:
        return Path(path).is_relative_to(self._mirrored)


def install(root: Path, mirrored: Path) -> None:
    """A tree that differs from the build in nothing has no folder, and is the build."""
    if (package := root / mirrored.name).is_dir():
        sys.meta_path.insert(0, TreeFinder(package, mirrored))
