"""The workflows' own scripts, in bash, with real torch."""

import os
import subprocess
import sys

import pytest
import yaml

from shardbot.actions.requirements import UNUSED
from tests.actions.runner import Run
from tests.adopt.rehearsal import open_wrong_pull
from tests.builds.index import Index
from tests.checkout import Checkout
from tests.programs import require_sandbox
from tests.standin import StandIn
from tests.standin.service import ROOT


def test_a_wrong_rule_goes_through_the_sandbox_to_a_failing_check(tmp_path):
    require_sandbox()
    with StandIn(Checkout(tmp_path / "origin").root) as github:
        number, head = open_wrong_pull(github)
        Run(tmp_path, github=github, settings="mode = 'blocking'\ndevice = 'cpu'", shell=True).all()
        [comment] = github.bot_comments(number)
    assert "Blocked" in comment["body"]
    assert "MISMATCH" in comment["body"]
    assert github.check_on(head)["conclusion"] == "failure"


def test_the_audit_compares_the_newest_nightly_with_the_one_before(tmp_path):
    with Index(tmp_path / "wheels") as index:

        def audit(status):
            run = Run(tmp_path, workflow="audit.yml", values={"vars.NIGHTLY_INDEX": index.url}, shell=True)
            steps = run.workflow["jobs"]["audit"]["steps"]
            steps[-2]["run"] += " --op aten.neg.default"
            steps[-2]["env"]["SHARDBOT_DEVICE"] = "cpu"
            if status:
                steps.pop()
            run.job("audit", status=status)
            return run

        index.publish("2.14.0.dev20260101", "a" * 40)
        assert "needs two wheels" in audit(2).log
        for day in (2, 3):  # The oldest is no working torch, so the audit would not pass on it.
            index.publish(f"2.14.0.dev2026010{day}", "a" * 40, runs=True)
        run = audit(0)
    assert "✅" in (run.folder / "audit/summary").read_text()
    assert "aten.neg.default" in (run.artifact / "report.html").read_text()


@pytest.mark.parametrize("name", ["plan", "review", "publish"])
def test_no_job_checks_a_pr_out_and_the_one_that_runs_its_code_can_only_read(name):
    job = yaml.safe_load((ROOT / ".github/workflows/review.yml").read_text())["jobs"][name]
    assert "checkout" not in str(job)
    assert "secrets" not in str(job)
    assert ("actions review" in str(job)) == (set(job.get("permissions", {}).values()) == {"read"})


@pytest.mark.parametrize("name", ["plan", "review", "publish"])
def test_no_job_is_cancelled_and_none_fails_in_advisory_mode(name):
    workflow = yaml.safe_load((ROOT / ".github/workflows/review.yml").read_text())
    job = workflow["jobs"][name]
    assert "concurrency" not in workflow | job
    assert sum(step["timeout-minutes"] for step in job["steps"]) < job["timeout-minutes"]
    verdicts = [step for step in job["steps"] if not step.get("continue-on-error")]
    assert len(verdicts) == (name != "review")
    fails = {"": False, 'mode = "advisory" # not blocking': False, "# mode = 'blocking'": False}
    fails |= {'name = "x"\r\nmode="Blocking"': True, "SHARDBOT_MODE = 'blocking'": True}
    for step in verdicts:
        for settings, expected in fails.items():
            done = subprocess.run(
                ["bash", "-e", "-c", step["run"]], env=os.environ | {"SETTINGS": settings, "HEAD": ""}
            )
            assert bool(done.returncode) == expected, settings


def test_a_failed_job_leaves_a_status_that_no_later_run_hides():
    step = yaml.safe_load((ROOT / ".github/workflows/review.yml").read_text())["jobs"]["plan"]["steps"][-1]
    env = {"SETTINGS": "name = 'mesh-bot'\nmode = 'blocking'", "HEAD": "abc", "GITHUB_REPOSITORY": "a/b"}
    script = f'gh() {{ echo "$@"; }}\n{step["run"]}'
    said = subprocess.run(["bash", "-e", "-c", script], env=os.environ | env, capture_output=True, text=True).stdout
    assert "repos/a/b/statuses/abc -f state=failure -f context=mesh-bot / may merge" in said


def test_plan_and_publish_import_none_of_what_is_not_installed_for_them():
    listed = subprocess.run([sys.executable, "-m", "shardbot.actions.requirements"], capture_output=True, text=True)
    assert ("pygithub" in listed.stdout.lower(), "torch" in listed.stdout) == (True, False)
    without = f"import sys; sys.modules.update(dict.fromkeys({UNUSED})); import shardbot.cli.actions"
    subprocess.run([sys.executable, "-c", without], check=True)
