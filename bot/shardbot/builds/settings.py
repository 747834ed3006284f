"""The `[build]` table of the settings, and the choice that is made from it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator


class BuildSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)

    source: Literal["installed", "nightly"] = "installed"
    index_url: str = Field(default="https://download.pytorch.org/whl/nightly/cpu", pattern="^https?://", repr=False)
    max_distance: int = Field(default=300, ge=0)
    """In commits, between a nightly and the merge base."""
    command: str | None = None
    """For PRs that change compiled code: run by bash in a checkout, it leaves a wheel of torch in `dist/`."""
    command_seconds: int = Field(default=4 * 3600, gt=0)
    command_network: bool = False
    disk_gib: float = Field(default=50, gt=0)

    @property
    def disk_bytes(self) -> int:
        return int(self.disk_gib * (1 << 30))

    @field_validator("index_url")
    @classmethod
    def _without_trailing_slash(cls, url: str) -> str:
        return url.rstrip("/")


class BuildChoice(BaseModel):
    model_config = ConfigDict(frozen=True)

    source: Literal["installed", "nightly", "command"] = "installed"
    version: str = ""
    behind: int | None = None
    """How many of the merge base's commits the build lacks; None if its commit is not in the repository."""
    ahead: int = 0
    clone_url: str = ""
    others: tuple["BuildChoice", ...] = ()
    """The next nearest nightlies, for when this one cannot be installed."""


class NoBuildFits(Exception):
    """There is no torch that this PR can run on, and trying again would not help."""
