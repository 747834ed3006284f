"""Plays many random histories through both routes: `python -m benchmarks.sequences`."""

import argparse
import gc
import time
import traceback

from tests.gate.any_order.routes import in_process
from tests.gate.any_order.story import play


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--stop-after", type=int, default=3, metavar="FAILURES")
    arguments = parser.parse_args()
    failures, played, started = 0, 0, time.process_time()
    gc.freeze()  # Or each collection walks all that the libraries have made.
    with in_process():
        while played < arguments.count and failures < arguments.stop_after:
            try:
                play(arguments.first + played)
            except Exception:
                traceback.print_exc(limit=-4)
                failures += 1
            played += 1
    print(f"{played:,} histories on each route, {failures} failed, in {time.process_time() - started:.0f} CPU seconds")
    raise SystemExit(failures > 0)


if __name__ == "__main__":
    main()
