"""Runs the `shardbot` steps of a workflow file as GitHub's runner would, each job in a folder of its own."""

import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import yaml
from click.testing import CliRunner

from shardbot.cli import main
from tests.standin.service import ROOT, environment

_RUN_IDS = itertools.count(1)


class Run:
    """One run of a workflow. With `shell` false its commands are called in this process, which is much quicker."""

    def __init__(self, folder, *, github=None, workflow="review.yml", settings="", values=None, shell=False):
        self.id = next(_RUN_IDS)
        self.folder = Path(folder, f"run-{self.id}")
        self.artifact = self.folder / "artifact"
        self.github, self.shell = github, shell
        self.workflow = yaml.safe_load((ROOT / ".github/workflows" / workflow).read_text())
        self.values = {"inputs.package": "unused", "inputs.settings": settings, **(values or {})}
        self.delivery = github and github.deliveries[-1]

    def all(self):
        if self.job("plan").get("plan"):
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
            granted = {
                key.replace("-", "_"): level for key, level in self.workflow["jobs"][name]["permissions"].items()
            }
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
