"""The service's settings, from a TOML file and the environment, read as people write them."""

import difflib
import json
import os
import re
import textwrap
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import platformdirs
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    field_validator,
)

from shardbot.builds.settings import BuildSettings
from shardbot.errors import UsageError
from shardbot.gate.policy import Policy
from shardbot.options import Options

PREFIX = "SHARDBOT_"
DEFAULT_FILE = Path("shardbot.toml")
_PATHS = ("private_key_file", "state_dir")
_NEVER_EMPTY = ("mode", "undecided", "xfails_block", "losses_block", "repositories")  # Their defaults open the gate.
_PEM = re.compile(r"-----BEGIN ([A-Z ]*PRIVATE KEY)-----(.*?)-----END \1-----", re.DOTALL)

_AnyCase = BeforeValidator(lambda value: value.lower().replace("-", "_") if isinstance(value, str) else value)
_Path = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
_Seconds = Annotated[float, Field(gt=0, le=7 * 86400)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    format: int = Field(default=1, ge=1, le=1)

    app_id: int | None = Field(default=None, gt=0)
    private_key_file: _Path | None = None
    private_key: SecretStr | None = None
    webhook_secret: SecretStr | None = None
    github_url: str = "https://api.github.com"
    repositories: tuple[str, ...] = ("pytorch/pytorch",)
    name: str = Field(default="shardbot", pattern=r"^[A-Za-z0-9][\w-]{0,38}$")

    mode: Annotated[Literal["advisory", "blocking"], _AnyCase] = "advisory"
    undecided: Annotated[Literal["neutral", "action_required"], _AnyCase] = "neutral"
    xfails_block: bool = False
    losses_block: bool = False
    outsiders: Annotated[Literal["wait", "run"], _AnyCase] = "wait"
    commands_per_hour: int = Field(default=30, gt=0)

    host: str = "127.0.0.1"
    port: int = Field(default=8080, ge=0, le=65535)
    metrics_host: str = "127.0.0.1"
    metrics_port: int = Field(default=9464, ge=0, le=65535)
    public_url: str | None = None
    database_url: SecretStr | None = None
    state_dir: _Path = Field(default_factory=lambda: platformdirs.user_state_path("shardbot"))

    sandbox: bool = True
    device: Annotated[str, _AnyCase] = "auto"
    cpu_fallback: bool = False
    build: BuildSettings = BuildSettings()
    budget: int = Field(default=Options().budget, gt=0)
    jobs: int | None = Field(default=None, gt=0)
    memory_mib: int = Field(default=16384, ge=64)
    run_timeout_seconds: _Seconds = 7200
    worker_timeout_seconds: _Seconds = 60
    sweep_seconds: _Seconds = 300

    @field_validator("github_url", "public_url")
    @classmethod
    def _web_address(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("it must start with https:// or http://, and name a host")
        return "https://api.github.com" if parts.hostname == "github.com" else url.rstrip("/")

    @field_validator("repositories", mode="before")
    @classmethod
    def _repository_names(cls, given: Any) -> Any:
        listed = given if isinstance(given, list | tuple) else [given]
        words = [word for item in listed for word in re.findall(r"""[^\s,;\[\]"']+""", str(item))]
        names = [re.sub(r"^https?://[^/]+/", "", word).strip("/").removesuffix(".git").lower() for word in words]
        if not names:
            raise ValueError("it must name at least one repository")
        for name in names:
            if not re.fullmatch(r"[\w-]+/[\w.-]+", name, re.ASCII):
                raise ValueError(f"{name!r} is not of the form owner/name")
        return tuple(dict.fromkeys(names))

    @field_validator("database_url")
    @classmethod
    def _known_database(cls, url: SecretStr) -> SecretStr:
        named = re.sub(r"^postgres(ql)?(\+\w+)?://", "postgresql+psycopg://", url.get_secret_value())
        if not named.startswith(("postgresql+psycopg://", "sqlite:///")):
            raise ValueError("it must start with postgresql:// or sqlite:///")
        return SecretStr(named)

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
            raise ValueError("it must be auto, cpu, cuda or cuda:N")
        return device

    def policy(self) -> Policy:
        return Policy(
            advisory=self.mode == "advisory",
            undecided=self.undecided,
            xfails_block=self.xfails_block,
            losses_block=self.losses_block,
            outsiders_run=self.outsiders == "run",
            budget=self.budget,
            name=self.name,
        )

    @property
    def sqlite_file(self) -> Path:
        return self.state_dir / "jobs.sqlite"

    def database(self) -> str:
        """The database's URL, for SQLAlchemy."""
        return self.database_url.get_secret_value() if self.database_url else f"sqlite:///{self.sqlite_file}"

    def app(self) -> tuple[int, str]:
        """The App's ID and its private key."""
        if self.app_id is None:
            raise _missing("app_id")
        if self.private_key_file:
            text, source = _read_text(self.private_key_file), str(self.private_key_file)
        elif self.private_key:
            text, source = self.private_key.get_secret_value(), "private_key"
        else:
            raise _missing("private_key_file")
        return self.app_id, _private_key(text, source)

    def secret(self) -> str:
        if self.webhook_secret is None:
            raise _missing("webhook_secret")
        return self.webhook_secret.get_secret_value()


_NAMES = [*(Settings.model_fields.keys() - {"build"}), *(f"build.{name}" for name in BuildSettings.model_fields)]


def settings_file(given: Path | None = None) -> Path | None:
    """`given`, else `$SHARDBOT_CONFIG`, else ./shardbot.toml if it exists."""
    named = _unquoted(os.environ.get(f"{PREFIX}CONFIG", ""))
    return given or (Path(named) if named else DEFAULT_FILE if DEFAULT_FILE.exists() else None)


def load_settings(file: Path | None = None, **flags: Any) -> Settings:
    """A command's `flags` over the environment over the settings file."""
    file = settings_file(file)
    in_file, in_environment = _read_file(file) if file else {}, _read_environment()
    build = {name.removeprefix("build."): value for name, value in in_environment.items() if "." in name}
    if isinstance(table := in_file.get("build", {}), dict):
        in_file["build"] = table | build
    return settings_of(
        in_file | {name: value for name, value in in_environment.items() if "." not in name} | _tidied(flags)
    )


def settings_of(values: Mapping[str, Any]) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]  # Its message alone: the value could be a secret.
        name = ".".join(map(str, first["loc"]))
        if first["type"] == "extra_forbidden":
            raise _unknown(name, _NAMES) from None
        raise UsageError(f"the setting {name} is wrong: {first['msg'].removeprefix('Value error, ')}") from None


def _read_environment() -> dict[str, str]:
    known = {PREFIX + name.upper().replace(".", "_"): name for name in _NAMES}
    for variable in os.environ.keys() - known:
        # Only a near miss is an error: other programs, Kubernetes among them, also set variables with our prefix.
        if variable.startswith(PREFIX) and _nearest(variable, known, cutoff=0.8):
            raise _unknown(variable, known)
    return {name: value for variable, name in known.items() if (value := _unquoted(os.environ.get(variable, "")))}


def _read_file(file: Path) -> dict[str, Any]:
    try:
        values = _tidied(tomllib.loads(_read_text(file)))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{file} is not valid TOML: {error}; text needs straight quotes around it") from None
    paths = {name: value for name in _PATHS if isinstance(value := values.get(name), str)}
    return values | {name: file.parent / Path(path).expanduser() for name, path in paths.items()}


def _tidied(table: Mapping[str, Any]) -> dict[str, Any]:
    """Keys as the model spells them, and text without the space around it. An empty value is no value."""
    tidy = {}
    for key, value in table.items():
        if (name := key.lower().replace("-", "_").removeprefix(PREFIX.lower())) in tidy:
            raise UsageError(f"the setting {name} is given twice")
        tidy[name] = _tidied(value) if isinstance(value, dict) else value.strip() if isinstance(value, str) else value
    return {name: value for name, value in tidy.items() if value != "" or name in _NEVER_EMPTY}


def _unquoted(value: str) -> str:
    """Docker's `--env-file` keeps the quotes that a shell would remove."""
    value = value.strip()
    return value[1:-1].strip() if len(value) > 1 and value[0] == value[-1] and value[0] in "\"'" else value


def _read_text(file: Path) -> str:
    try:
        content = file.read_bytes()
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        shown = "the private key's file (for the key itself, set private_key)" if "BEGIN" in str(file) else file
        raise UsageError(f"cannot read {shown}: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"{file} is not UTF-8 text") from None


def _private_key(text: str, source: str) -> str:
    """The key in PEM, though its line breaks may have become `\\n`, spaces or nothing."""
    kind, body = match.groups() if (match := _PEM.search(text)) else ("", "")
    lines = textwrap.fill(re.sub(r"\\+[rn]|\s", "", body), 64)
    pem = f"-----BEGIN {kind}-----\n{lines}\n-----END {kind}-----\n"
    try:
        if isinstance(load_pem_private_key(pem.encode(), password=None), RSAPrivateKey):
            return pem
    except (ValueError, TypeError, UnsupportedAlgorithm):
        pass
    raise UsageError(f"{source} does not hold an RSA private key: use the whole .pem file that GitHub gave you")


def _nearest(name: str, known: Iterable[str], *, cutoff: float = 0.6) -> str | None:
    bare = {candidate.removeprefix(PREFIX): candidate for candidate in known}
    return next((bare[near] for near in difflib.get_close_matches(name.removeprefix(PREFIX), bare, 1, cutoff)), None)


def _unknown(name: str, known: Iterable[str]) -> UsageError:
    nearest = _nearest(name, known)
    return UsageError(f"there is no setting {name}" + (f": did you mean {nearest}?" if nearest else ""))


def _missing(name: str) -> UsageError:
    return UsageError(f"the setting {name} is missing: put it in the settings file, or set {PREFIX}{name.upper()}")
