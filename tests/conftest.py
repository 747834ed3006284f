import os
from pathlib import Path

# One cache for all tests and xdist workers, kept between runs: recording OpInfo's calls is the slowest step.
os.environ.setdefault("SHARDBOT_CACHE", str(Path(__file__).parents[1] / ".shardbot_cache"))

# These play a user's own process, so they must run before any test has replaced its process groups with threads.
IN_A_USERS_PROCESS = ("test_check_sharding.py", "test_in_a_job.py", "test_processes.py", "test_parity.py")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in IN_A_USERS_PROCESS)
