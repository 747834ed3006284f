import re
from datetime import date, timedelta
from pathlib import Path

import pytest
from click.testing import CliRunner

from shardbot.cli import main
from tests.builds.index import Index
from tests.programs import require_sandbox
from tests.standin import Fault
from tests.standin.service import free_port


def doctor(github, *arguments, **settings):
    env = github.settings() | {f"SHARDBOT_{name.upper()}": value for name, value in settings.items()}
    return CliRunner().invoke(main, ["doctor", *arguments], env=env, catch_exceptions=False)


def failures(result):
    """What was found and how to fix it, by subject."""
    assert result.exit_code == 1
    return dict(re.findall(r"^FAIL (.*?): (.*\n +fix: .*)", result.output, re.MULTILINE))


def test_a_sound_installation_passes_the_self_test_in_the_sandbox(github):
    require_sandbox()
    result = doctor(github, device="cpu")
    assert result.exit_code == 0, result.output
    subjects = re.findall(r"^ok +([^:]+):", result.output, re.MULTILINE)
    assert subjects == [
        *("settings", "webhook secret", "git", "key", "permissions on example/pytorch"),
        *("git access to example/pytorch", "database", "sandbox", "torch"),
    ]
    assert "passes the self-test on the CPU, inside the sandbox" in result.output


@pytest.mark.parametrize(
    ("settings", "subject", "said"),
    [
        ({"webhook_secret": ""}, "webhook secret", "SHARDBOT_WEBHOOK_SECRET"),
        ({"private_key": "not a key"}, "key", "the whole .pem file"),
        ({"app_id": "8"}, "key", "are of the same App"),
        ({"repositories": "example/other"}, "permissions on example/other", "Install App"),
        ({}, "database", "workers cannot share SQLite"),
    ],
)
def test_each_wrong_setting_is_named_with_its_fix(github, settings, subject, said):
    assert said in failures(doctor(github, "--no-worker", **settings))[subject]


def test_missing_permissions_and_events_are_listed(github):
    github.app_permissions["checks"] = "read"
    github.app_events.remove("issue_comment")
    found = failures(doctor(github, "--no-worker"))["permissions on example/pytorch"]
    assert "it lacks checks: write, the issue_comment event" in found


def test_servers_that_are_down_are_named_and_no_secret_is_shown(github, tmp_path):
    github.faults.append(Fault(r"\.git/", times=9))
    database = f"postgresql://bot:hunter2@127.0.0.1:{free_port()}/bot"
    with Index(tmp_path / "wheels") as index:
        index.down = True
        result = doctor(github, "--no-worker", database_url=database, build_source="nightly", build_index_url=index.url)
    assert set(failures(result)) == {"git access to example/pytorch", "database", "package index"}
    assert not re.search(f"hunter2|{github.webhook_secret}|ghs_", result.output)


@pytest.mark.parametrize("age", [1, 60])
def test_an_index_that_no_longer_gets_nightlies_is_named(github, tmp_path, age):
    with Index(tmp_path / "wheels") as index:
        index.publish(f"2.16.0.dev{date.today() - timedelta(age):%Y%m%d}", "0" * 40)
        result = doctor(github, "--no-worker", build_source="nightly", build_index_url=index.url)
    assert ("a newer CUDA" in failures(result).get("package index", "")) == (age == 60)


def test_missing_programs_are_named(github, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    found = failures(doctor(github))
    assert "apt-get install git" in found["git"]
    assert "apt-get install bubblewrap" in found["sandbox"]


def test_a_torch_that_fails_the_self_test_is_named(github, monkeypatch, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise ImportError('a broken installation')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "a broken installation" in failures(doctor(github, "--worker", sandbox="off", device="cpu"))["torch"]


def test_a_worker_is_not_asked_for_a_key_but_is_for_its_gpu(github):
    found = failures(doctor(github, "--worker", private_key="", sandbox="off", device="cuda:99"))
    assert (set(found), github.exchanges) == ({"database", "GPU 99"}, [])


@pytest.mark.cuda
@pytest.mark.skipif(not Path("/dev/nvidia0").exists(), reason="needs a GPU")
def test_the_self_test_passes_on_the_gpu(github):
    assert re.search("^ok +GPU 0: .*inside the sandbox", doctor(github, device="cuda:0").output, re.MULTILINE)
