"""`shardbot trace` and `shardbot parity`: a user's own run, watched by the validator's launcher."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import psutil

from shardbot.reports.verdict import decide
from shardbot.review.findings.rows import fault, finding
from shardbot.review.planning.subjects import Origin
from shardbot.runner.host import Host
from shardbot.runner.server import parse
from shardbot.trees.overlay import Build, lay_out
from shardbot_validator.protocol.report import Effort, Report, Run
from shardbot_validator.protocol.report.findings import Finding
from shardbot_validator.protocol.traced import Launch, Traced, TracedFault

_DEFAULTS = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "1"}
_MOST_NAMED = 12
_BEYOND_OPS = (
    "Only ops are compared: not redistribute, from_local or to_local, nor what is done to local tensors. "
    "`shardbot parity` sees mistakes there."
)


@contextlib.contextmanager
def _launched(python: str, folder: Path, validator_folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    """In the user's folder and with their terminal, as under torchrun. Leaving ends all that the script started."""
    path = os.pathsep.join(filter(None, [str(validator_folder), os.environ.get("PYTHONPATH")]))
    process = subprocess.Popen(
        [python, "-P", "-m", "shardbot_validator.tracing", folder],
        env=_DEFAULTS | dict(os.environ) | {"PYTHONPATH": path},
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        below: list[psutil.Process] = []
        with contextlib.suppress(psutil.Error):
            below = psutil.Process(process.pid).children(recursive=True)
        for descendant in below:
            with contextlib.suppress(psutil.Error):
                descendant.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _finding(found: TracedFault) -> Finding:
    origin = Origin(found.op, found.source)
    if found.witness is None:
        return finding(found.op, origin, "incorrect", found.rule, None, found.detail)
    return replace(fault(found.op, origin, found.witness, None, confirmed=True), rule=found.rule, detail=found.detail)


def _notes(traced: Traced, launch: Launch) -> Iterator[str]:
    """What was never compared has its reason in its row."""
    never = {(row.op, row.not_checked) for row in traced.ops}
    what = "Calls" if launch.command == "trace" else "Tensors"
    for why, counts in traced.not_compared.items():
        if some := [f"{op} ({count})" for op, count in counts.items() if (op, why) not in never]:
            more = f" and {len(some) - _MOST_NAMED} more" if some[_MOST_NAMED:] else ""
            yield f"{what} not compared, since {why}: {', '.join(some[:_MOST_NAMED])}{more}."
    yield from traced.notes
    if launch.command == "trace":
        yield _BEYOND_OPS


def watch_script(launch: Launch, host: Host) -> Report:
    started, build = time.monotonic(), Build.of(host.python)
    with lay_out(build, {}) as tree, tempfile.TemporaryDirectory(prefix="shardbot-trace-") as scratch:
        folder = Path(scratch)
        result = folder / "result.json"
        (folder / "launch.json").write_text(json.dumps(vars(launch)))
        with _launched(build.python, folder, tree.root) as process:
            while not result.exists() and process.poll() is None:
                time.sleep(0.05)
        if result.exists():
            traced = parse(Traced, json.loads(result.read_bytes()))
        else:
            traced = Traced(failure=f"the ranks' launcher ended with status {process.returncode}")
    compared = sum(row.cases for row in traced.ops)
    skipped = sum(count for counts in traced.not_compared.values() for count in counts.values())
    failure = [f"The run did not end well: {traced.failure}."] if traced.failure and traced.faults else []
    return decide(
        Report(
            verdict="undecided",
            undecided_because=traced.why_undecided,
            run=Run(
                command=launch.command, torch=build.version, device="cpu", seconds=round(time.monotonic() - started, 1)
            ),
            ops=traced.ops,
            findings=list(map(_finding, traced.faults)),
            effort=Effort(cases=compared, planned_cases=compared + skipped),
            notes=[*failure, *_notes(traced, launch)],
        )
    )
