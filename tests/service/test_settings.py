import re
from pathlib import Path

import pytest

from shardbot.errors import UsageError
from shardbot.settings import Settings, load_settings

FILE = """\
app_id = 7
webhook_secret = "hush"
github_url = "https://git.example.invalid/api/v3"
repositories = ["example/pytorch", "example/fork"]
mode = "blocking"

[build]
max_distance = 5
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(content=FILE, **environ):
        (file := tmp_path / "shardbot.toml").write_bytes(content.encode() if isinstance(content, str) else content)
        with monkeypatch.context() as patch:
            for name, value in environ.items():
                patch.setenv(f"SHARDBOT_{name.upper()}", value)
            return load_settings(file)

    return read


SAME = {
    "a BOM and CRLF": "\ufeff" + FILE.replace("\n", "\r\n"),
    "UTF-16": FILE.encode("utf-16"),
    "a trailing slash": FILE.replace("v3", "v3/"),
    "a number in quotes": FILE.replace("= 7", '= " 7"'),
    "other spellings": FILE.replace("app_id", "SHARDBOT_APP_ID").replace("x_d", "x-d").replace("block", "Block"),
    "repositories as text": re.sub(r'\[".*\]', '"Example/PyTorch, https://github.com/example/fork.git/"', FILE),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_a_file_is_read_as_people_write_it(read, content):
    settings = read(content)
    assert settings.model_dump() == read().model_dump()
    assert (settings.app_id, settings.mode, settings.build.max_distance) == (7, "blocking", 5)
    assert settings.repositories == ("example/pytorch", "example/fork")


def test_the_environment_wins_and_may_carry_quotes_and_strangers(read):
    environ = {"mode": '"advisory"\r', "sandbox": "OFF", "build_source": "nightly", "port": "", "build_url_id": "x"}
    settings = read(**environ, database_url="postgres://u:p@db/x", cache="/somewhere")
    assert (settings.mode, settings.sandbox, settings.port) == ("advisory", False, 8080)
    assert (settings.build.source, settings.build.max_distance) == ("nightly", 5)
    assert settings.database() == "postgresql+psycopg://u:p@db/x"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\\n", "\\r\\n", " ", ""])
def test_a_key_is_read_however_its_lines_were_joined(github, read, tmp_path, newline):
    pasted = github.private_key.replace("\n", newline)
    assert read(private_key=pasted).app() == (7, github.private_key)
    (tmp_path / "app.pem").write_bytes(f"\ufeff{pasted}".encode())
    assert read(f'private_key_file = "app.pem"\n{FILE}').app() == (7, github.private_key)


@pytest.mark.parametrize(
    ("content", "environ", "message"),
    [
        ('webhok_secret = "hush"', {}, "there is no setting webhok_secret: did you mean webhook_secret?"),
        ("[build]\nmax_distanse = 1", {}, "did you mean build.max_distance?"),
        ('[build]\nmode = "blocking"', {}, "there is no setting build.mode"),
        ("", {"appid": "7"}, "did you mean SHARDBOT_APP_ID?"),
        ("mode = blocking", {}, "(at line 1, column 8)"),
        ('mode = "strict"', {}, "'advisory' or 'blocking'"),
        ('mode = ""', {}, "'advisory' or 'blocking'"),
        ('Mode = ""', {}, "'advisory' or 'blocking'"),
        ('mode = "blocking"\nMode = "advisory"', {}, "the setting mode is given twice"),
        ("repositories = []", {}, "at least one repository"),
        ('repositories = ""', {}, "at least one repository"),
        ("format = 2", {}, "the setting format is wrong"),
        ('repositories = ["pytorch"]', {}, "'pytorch' is not of the form owner/name"),
        ("", {"github_url": "api.github.com"}, "it must start with https://"),
        ("", {"database_url": "mysql://u:hush@db"}, "it must start with postgresql://"),
        ("app_id = 7", {}, "set SHARDBOT_PRIVATE_KEY_FILE"),
        ("app_id = 7", {"private_key": "hush"}, "does not hold an RSA private key"),
        ("app_id = 7", {"private_key_file": "-----BEGIN hush"}, "for the key itself, set private_key"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_shown(read, content, environ, message):
    with pytest.raises(UsageError) as refusal:
        read(content, **environ).app()
    assert message in str(refusal.value)
    assert "hush" not in str(refusal.value)


def test_the_manual_has_every_setting():
    manual = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name}" not in manual] == []
