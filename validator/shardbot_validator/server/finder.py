"""Makes a tree's Python win over any finder, while what is compiled or generated still comes from the build.

An editable install puts a finder of its own first, which maps each module to the checkout whatever the path says.
"""

import _imp
import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

_ALIAS_DESCRIPTOR = 200
ALIAS = Path(f"/proc/self/fd/{_ALIAS_DESCRIPTOR}")
"""A root that is another folder in each process, so that trees which share an import also share their paths."""


def spec_from_later_finders(finder: object, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    later = sys.meta_path[sys.meta_path.index(finder) + 1 :]  # type: ignore[arg-type]
    return next(filter(None, (other.find_spec(name, path) for other in later)), None)


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Bytecode goes by the file that is linked to. A tree's own file has none: it lasts for one review."""
        real = Path(self.path).resolve()
        if real.is_relative_to(_finder().root.resolve()):
            return self.source_to_code(real.read_bytes(), self.path)
        code = SourceFileLoader(fullname, str(real)).get_code(fullname)
        assert code
        _imp._fix_co_filename(code, self.path)  # type: ignore[attr-defined]
        return code


class TreeFinder:
    def __init__(self, root: Path, mirrored: Path) -> None:
        """`root` holds a folder that stands for the build's folder of sources, `mirrored`."""
        self.root, self._mirrored = root, mirrored

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        top, *below = name.split(".")
        if top != self._mirrored.name:
            return None
        place = self.root.joinpath(top, *below)
        if (own := place / "__init__.py").is_file():
            built = spec_from_later_finders(self, name, path)
            others = [
                at for at in getattr(built, "submodule_search_locations", None) or () if not self._is_mirrored(at)
            ]
            folders = list(dict.fromkeys([str(place), *others]))
            return spec_from_file_location(
                name, own, loader=_Loader(name, str(own)), submodule_search_locations=folders
            )
        if (own := place.with_name(f"{place.name}.py")).is_file():
            return spec_from_file_location(name, own, loader=_Loader(name, str(own)))
        built = spec_from_later_finders(self, name, path)
        if built and built.origin and built.origin.endswith(".py") and self._is_mirrored(built.origin):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)  # This tree has deleted it.
        return built

    def _is_mirrored(self, path: str) -> bool:
        return Path(path).is_relative_to(self._mirrored)


def _finder() -> TreeFinder:
    return next(finder for finder in sys.meta_path if isinstance(finder, TreeFinder))


def install(root: Path, mirrored: Path) -> None:
    sys.meta_path.insert(0, TreeFinder(root, mirrored))


def serve_through_the_alias(root: str) -> None:
    """From now on the files come from `root`."""
    folder = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    os.dup2(folder, _ALIAS_DESCRIPTOR)
    os.close(folder)
    sys.path[:] = [str(ALIAS) if Path(entry) == _finder().root else entry for entry in sys.path]
    _finder().root = ALIAS
    importlib.invalidate_caches()
