import os
from pathlib import Path

# One cache for all tests and xdist workers, kept between runs: recording OpInfo's calls is the slowest step.
os.environ.setdefault("SHARDBOT_CACHE", str(Path(__file__).parents[1] / ".shardbot_cache"))
