import contextlib
import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import requests
from click.testing import CliRunner

from shardbot.adopt.manifest import manifest
from shardbot.adopt.registration import creation_page
from shardbot.builds.settings import BuildSettings
from shardbot.cli import main
from shardbot.settings import Settings, load_settings
from tests.adopt.browser import read_form
from tests.standin import Fault

DEPLOY = Path(__file__).parents[2] / "deploy"


def arguments(github, *more):
    where = ["--repository", "Example/pytorch", "--public-url", "https://bot.example/webhook/"]
    return ["setup", "--github-url", f"{github.url}/", "--port", "0", *where, *more]


@contextlib.contextmanager
def setting_up(github, *more):
    """The running command, and the address that it printed."""
    command = [sys.executable, "-m", "shardbot", *arguments(github, *more)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, next(line.strip() for line in process.stdout if "state=" in line)
        finally:
            process.kill()


def code_from(github):
    """As for someone whose browser cannot reach the machine that runs the command: the address that failed to load."""
    form = {"manifest": json.dumps(manifest("bot", "https://bot.example") | {"redirect_url": "http://127.0.0.1/"})}
    action = f"{creation_page(github.url, 'example')}?state=any"
    return requests.post(action, form, allow_redirects=False, timeout=60).headers["Location"]


def test_setup_registers_the_app_and_writes_settings_that_doctor_accepts(github):
    with setting_up(github, "--merge-queue") as (process, url):
        for wrong in (url.partition("?")[0], f"{url}x&code=forged"):
            assert requests.get(wrong, timeout=60).status_code == 403
        action, described = read_form(url)
        assert "Registered" in requests.post(action, {"manifest": described}, timeout=60).text
        said = process.stdout.read()
        assert process.wait() == 0
    assert f"{github.url}/apps/shardbot/installations/new" in said
    assert github.webhook_secret not in said
    assert github.webhook_url == "https://bot.example/webhook"
    assert (github.app_permissions["merge_queues"], github.app_events[-1]) == ("read", "merge_group")
    settings = load_settings()
    assert (settings.app(), settings.secret()) == ((7, github.private_key), github.webhook_secret)
    assert (settings.repositories, settings.mode) == (("example/pytorch",), "advisory")
    assert {Path(name).stat().st_mode & 0o777 for name in ("shardbot.toml", "shardbot.pem")} == {0o600}
    assert "ok   git access to example/pytorch" in CliRunner().invoke(main, ["doctor", "--no-worker"]).output


def test_a_pasted_address_works_once_and_survives_a_failure_of_github(github):
    address = code_from(github)
    github.faults.append(Fault("conversions"))
    failed = CliRunner().invoke(main, arguments(github, "--code", address))
    code = re.search(r"again with --code (\w+)", failed.output)[1]
    assert code in address
    assert CliRunner().invoke(main, arguments(github, "--code", address, "--config", "etc/a.toml")).exit_code == 0
    assert load_settings(Path("etc/a.toml")).app()[1] == github.private_key
    again = CliRunner().invoke(main, arguments(github, "--code", code))
    assert (again.exit_code, Path("shardbot.toml").exists()) == (2, False)
    assert "it works once" in again.output


@pytest.mark.parametrize(
    ("more", "said"),
    [
        (["--config", "taken.toml"], "taken.pem exists already"),
        (["--config", "taken.pem/a.toml"], "cannot write to taken.pem"),
        (["--public-url", "bot.example"], "must start with https://"),
        (["--repository", "pytorch"], "not of the form owner/name"),
        (["--repository", "a/b,c/d"], "repositories of one owner"),
    ],
)
def test_a_mistake_is_named_before_the_code_is_spent(github, more, said):
    Path("taken.pem").write_text("an older key")
    result = CliRunner().invoke(main, arguments(github, "--code", code_from(github), *more))
    assert (result.exit_code, github.exchanges) == (2, [])
    assert said in result.output
    assert Path("taken.pem").read_text() == "an older key"


@pytest.mark.parametrize(
    ("api", "organization", "page"),
    [
        ("https://api.github.com", "pytorch", "https://github.com/organizations/pytorch/settings/apps/new"),
        ("https://git.example/api/v3", None, "https://git.example/settings/apps/new"),
    ],
)
def test_the_manifest_goes_to_the_site_of_the_api(api, organization, page):
    assert creation_page(api, organization) == page


def test_the_manifest_in_deploy_is_the_one_that_setup_sends():
    shipped = json.loads((DEPLOY / "app-manifest.json").read_text())
    assert shipped == manifest(shipped["name"], shipped["url"])


def test_the_annotated_settings_file_has_every_setting_at_its_default():
    assert load_settings(DEPLOY / "shardbot.toml").model_dump() == Settings().model_dump()
    every = tomllib.loads(re.sub(r"^# (?=\w+ = )", "", (DEPLOY / "shardbot.toml").read_text(), flags=re.MULTILINE))
    assert (set(every), set(every["build"])) == (set(Settings.model_fields), set(BuildSettings.model_fields))
