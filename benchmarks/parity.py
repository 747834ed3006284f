"""`shardbot parity` on right runs and planted mistakes, and its cost beside the bare script under torchrun.

`python -m benchmarks.parity [SETTING...]`. The Llama needs transformers and accelerate, so it runs only when named.
Each script makes just the steps that are compared, so `parity` gains nothing by ending it early.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.trace import SCRIPT, timed, torchrun

STEPS = 5
MOST_TIMES = 3


@dataclass(frozen=True)
class Setting:
    ranks: int
    script: tuple[object, ...]
    mistake: str
    first: str
    """What departs first with that mistake."""


TRANSFORMER = (SCRIPT, "--dropout", 0)
SETTINGS = {
    "tp": Setting(2, (*TRANSFORMER, "--tp", 2), "local-mean", "2.down (Linear)"),
    "fsdp": Setting(2, (*TRANSFORMER, "--tp", 1), "loss-scale", "4.bias"),
    "both": Setting(4, (*TRANSFORMER, "--tp", 2), "local-mean", "2.down (Linear)"),
    "llama": Setting(
        2, (Path(__file__).with_name("llama.py"),), "swapped-heads", "model.layers.1.self_attn.q_proj (Linear)"
    ),
}


def parity(ranks: int, *script: object) -> tuple[float, str]:
    """Its CPU seconds, and its first finding or else its verdict."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "report.json")
        seconds, _ = timed(sys.executable, "-m", "shardbot", "parity", "--world-size", ranks, "--json", file, *script)
        report = json.loads(file.read_text())
    return seconds, report["findings"][0]["op"] if report["findings"] else report["verdict"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="SETTING", help=", ".join(SETTINGS))
    names = parser.parse_args().settings or ["tp", "fsdp", "both"]
    if unknown := set(names) - SETTINGS.keys():
        parser.error(f"no such setting: {', '.join(unknown)}")
    print("| Run | Type | torchrun, CPU s | Right | Ratio | With a mistake | Ratio |\n|:--|:--|--:|:--|--:|:--|--:|")
    holds = True
    for name, dtype in ((name, dtype) for name in names for dtype in ("float32", "bfloat16")):
        setting = SETTINGS[name]
        script = (*setting.script, "--steps", STEPS, "--dtypes", dtype)
        bare, done = timed(*torchrun(setting.ranks), *script)
        if done.returncode:
            sys.exit(done.stderr)
        right, verdict = parity(setting.ranks, *script)
        wrong, first = parity(setting.ranks, *script, "--mistake", setting.mistake)
        cells = [name, dtype, f"{bare:.1f}", verdict, f"{right / bare:.2f}", f"`{first}`", f"{wrong / bare:.2f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
        holds &= (verdict, first) == ("pass", setting.first) and max(right, wrong) <= MOST_TIMES * bare
    sys.exit(not holds)


if __name__ == "__main__":
    main()
