# The project's own CUDA tests. They run once the repository variable GPU_RUNNER holds a runner's label, and never for
# pull requests, whose authors would then run code on that runner.
name: GPU tests

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    if: vars.GPU_RUNNER
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m venv .venv && .venv/bin/pip install -e '.[dev]'
      - name: Require a GPU, or the tests would skip
        run: .venv/bin/python -c 'import torch; torch.ones(1).cuda()'
      - run: .venv/bin/pytest -m cuda
