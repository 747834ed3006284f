"""Runs the `shardbot` steps of a workflow file as GitHub's runner would, each job in a folder of its own."""

import contextlib
import copy
import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from shardbot.actions import review, update
from shardbot.cli import main
from shardbot.review import diff
from tests.service import scripted
from tests.standin.service import ROOT, Service, environment


def start_workflow_run(github, delivery):
    """The run that the callers in deploy/ give an event, or None if it has no job to run."""
    event, payload = delivery.event.replace("pull_request", "pull_request_target"), delivery.payload
    for caller in ("deploy/caller.yml", "deploy/caller-retarget.yml"):
        triggers = _parsed(caller)[True]  # YAML reads `on` as true.
        if event in triggers and payload["action"] in (triggers[event] or {}).get("types", [payload["action"]]):
            run = github.start_workflow_run(caller, delivery)
            if payload["action"] != "edited" or "base" in payload["changes"]:
                return run
            run.conclusion = "skipped"
    return None


@functools.cache
def _parsed(path):
    return yaml.safe_load((ROOT / path).read_text())


class Run:
    """One run of a workflow. With `shell` false its commands are called in this process, which is much quicker."""

    def __init__(
        self,
        folder,
        *,
        github=None,
        workflow="review.yml",
        settings="",
        values=None,
        shell=False,
        delivery=None,
        on_github=None,
    ):
        self.delivery = delivery or (github and github.deliveries[-1])
        self.on_github = on_github or (github and github.start_workflow_run("deploy/caller.yml", self.delivery))
        self.id = self.on_github.id if github else uuid.uuid4().int
        self.folder = Path(folder, f"run-{self.id}")
        self.artifact = self.folder / "artifact"
        self.github, self.shell = github, shell
        self.workflow = copy.deepcopy(_parsed(f".github/workflows/{workflow}"))
        self.values = {"inputs.package": "unused", "inputs.settings": settings, **(values or {})}

    def all(self):
        return self.finish() if self.job("plan").get("plan") else self

    def finish(self):
        self.job("review")
        self.job("publish")
        return self

    def job(self, name, *, status=0):
        """The job's outputs."""
        job, folder = self.workflow["jobs"][name], self.folder / name
        folder.mkdir(parents=True)
        (folder / "outputs").touch()
        variables = self._variables(name, folder)
        for step in job["steps"]:
            artifact = Path(step.get("with", {}).get("path", "").replace("${{ runner.temp }}", str(folder)))
            if "upload-artifact" in step.get("uses", ""):
                shutil.copytree(artifact, self.artifact)
            elif "download-artifact" in step.get("uses", "") and self.artifact.exists():
                shutil.copytree(self.artifact, artifact)
            elif "shardbot actions" in step.get("run", ""):
                given = self.workflow.get("env", {}) | step.get("env", {})
                env = variables | {
                    key: re.sub(r"\${{ (.*?) }}", lambda m: self.values[m[1]], v) for key, v in given.items()
                }
                code, self.log = (_in_bash if self.shell else _in_process)(step["run"], env, folder)
                assert code == status, self.log
        outputs = dict(line.split("=", 1) for line in (folder / "outputs").read_text().splitlines())
        self.values |= {f"needs.{name}.outputs.{key}": outputs.get(key, "") for key in job.get("outputs", ())}
        if self.github and name != "review" and not outputs.get("plan"):
            self.on_github.conclusion = "success"
        return outputs

    def _variables(self, name, folder):
        variables = {
            "RUNNER_TEMP": str(folder),
            "GITHUB_OUTPUT": str(folder / "outputs"),
            "GITHUB_STEP_SUMMARY": str(folder / "summary"),
            "GITHUB_RUN_ID": str(self.id),
            "SHARDBOT_CONFIG": "",
        }
        if github := self.github:
            permissions = self.workflow["jobs"][name]["permissions"]
            granted = {key.replace("-", "_"): level for key, level in permissions.items()}
            self.values["github.token"] = github.issue_token(permissions=granted, token=f"ghs_{self.id}_{name}")
            (folder / "event.json").write_text(json.dumps(self.delivery.payload))
            variables |= {
                "GITHUB_EVENT_NAME": self.delivery.event.replace("pull_request", "pull_request_target"),
                "GITHUB_EVENT_PATH": str(folder / "event.json"),
                "GITHUB_API_URL": github.url,
                "GITHUB_SERVER_URL": github.url,
                "GITHUB_REPOSITORY": github.repository,
            }
        return variables


class Actions:
    """The route as a whole, with the ways of `Service`. A plan runs at its event, and the rest when a test waits."""

    check, report, replies = Service.check, Service.report, Service.replies

    def __init__(self, github, folder, **settings):
        self.github, self.folder, self.waiting = github, folder, []
        given = {"mode": "blocking", "sandbox": False} | settings
        self.settings = "\n".join(f"{name} = {json.dumps(value)}" for name, value in given.items())
        github.on_delivery = self._plan

    def _plan(self, delivery):
        if not (on_github := start_workflow_run(self.github, delivery)):
            return
        run = Run(self.folder, github=self.github, settings=self.settings, delivery=delivery, on_github=on_github)
        if run.job("plan").get("plan"):
            self.waiting.append(run)

    def settle(self):
        while self.waiting:
            self.waiting.pop(0).finish()

    def reach(self, pause):
        """A review that has not begun is as good as one that is held."""

    def ask(self, number, text, **who):
        earlier = len(self.waiting)
        comment_id = self.github.comment(number, text, **who)
        while self.waiting[earlier:]:
            self.waiting.pop().finish()
        [reply] = self.replies(number, comment_id)
        return reply.partition("\n")[2]


@contextlib.contextmanager
def scripted_actions(folder):
    """Steps in this process get the scripted review, and do not wait for other workflow runs or for GitHub."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(diff, "diff_change", scripted.diff_change)
        patch.setattr(update, "SETTLE_SECONDS", 0)
        patch.setattr(review, "ASK_GITHUB_SECONDS", 0)
        patch.setenv("SHARDBOT_CACHE", str(folder / "cache"))
        yield


def _in_bash(script, env, folder):
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-e", "-c", script], env=environment({}) | path | env, cwd=folder, capture_output=True
    )
    return done.returncode, (done.stdout + done.stderr).decode()


def _in_process(script, env, folder):
    (folder / "shardbot.toml").write_text(env.get("SETTINGS", ""))
    command = shlex.split(script.strip().splitlines()[-1].replace("$RUNNER_TEMP", str(folder)))
    env = env | {"SHARDBOT_CONFIG": str(folder / "shardbot.toml")}
    result = CliRunner().invoke(main, command[1:], env=env, catch_exceptions=False)
    return result.exit_code, result.output
