"""The wheels of torch on a package index, and the commit that each was built from."""

import re
import tempfile
import zipfile
from dataclasses import dataclass
from datetime import date

import remotezip  # type: ignore[import-untyped]
import requests
from packaging.tags import sys_tags
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version
from pypi_simple import NoSuchProjectError, PyPISimple, UnsupportedContentTypeError, UnsupportedRepoVersionError

from shardbot.errors import Outage

VERSION_FILE = "torch/version.py"
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Wheel:
    version: Version
    url: str

    @property
    def day(self) -> date | None:
        """A nightly's version ends in its date, as `2.14.0.dev20261201` does."""
        try:
            return date.fromisoformat(str(self.version.dev))
        except ValueError:
            return None


def list_wheels(index_url: str) -> list[Wheel]:
    """One wheel for each version that this Python can install, newest first."""
    try:
        with PyPISimple(index_url) as index:
            files = index.get_project_page("torch", timeout=_TIMEOUT_SECONDS).packages
    except NoSuchProjectError:
        return []
    except (UnsupportedContentTypeError, UnsupportedRepoVersionError):
        raise Outage("the package index did not answer with a list of files") from None
    except requests.RequestException as error:
        raise _unreachable(error) from None
    supported = set(sys_tags())
    wheels = {}
    for file in files:
        try:
            name, version, _, tags = parse_wheel_filename(file.filename)
        except InvalidWheelFilename:
            continue
        if name == "torch" and tags & supported and not file.is_yanked:
            wheels[version] = Wheel(version, file.url)
    return [wheels[version] for version in sorted(wheels, reverse=True)]


def answers_about(index_url: str, project: str) -> bool:
    """Whether the index lists the project's files or says that it has none, as PyTorch's does with a 403."""
    try:
        status = requests.get(f"{index_url}/{canonicalize_name(project)}/", timeout=_TIMEOUT_SECONDS).status_code
    except requests.RequestException:
        return False
    return status in (200, 403, 404)


def built_from(wheel: Wheel) -> str | None:
    """The wheel's `git_version`. Where the index serves ranges, this costs a megabyte or two of the download."""
    try:
        try:
            with remotezip.RemoteZip(wheel.url, timeout=_TIMEOUT_SECONDS, support_suffix_range=False) as archive:
                return git_version(archive.read(VERSION_FILE))
        except (remotezip.RangeNotSupported, remotezip.RemoteZipError):
            with requests.get(wheel.url, stream=True, timeout=_TIMEOUT_SECONDS) as reply:
                if reply.status_code in (403, 404):  # Old nightlies are deleted before they are unlisted.
                    return None
                reply.raise_for_status()
                with tempfile.TemporaryFile() as file:
                    file.writelines(reply.iter_content(1 << 20))
                    return git_version(zipfile.ZipFile(file).read(VERSION_FILE))
    except (KeyError, zipfile.BadZipFile):
        return None
    except requests.RequestException as error:
        raise _unreachable(error) from None


def git_version(version_file: bytes) -> str | None:
    match = re.search(rb"""^git_version\b[^=]*= *['"]([0-9a-f]{40,64})['"]""", version_file, re.MULTILINE)
    return match[1].decode() if match else None


def _unreachable(error: requests.RequestException) -> Outage:
    """Without the address, which may hold a password: this message can end up in a comment."""
    cause = type(error).__name__ if error.response is None else f"status {error.response.status_code}"
    return Outage(f"the package index did not answer ({cause})")
