# Compares the newest nightly of torch with the one before it, over every op that DTensor registers, and fails on a
# newly incorrect rule. For CUDA, set the repository variables GPU_RUNNER (a label) and NIGHTLY_INDEX (its wheels).
# It also runs shardbot's self-test and its tests of torch's internals on that nightly, to learn early what has moved.
name: Nightly audit

on:
  schedule:
    - cron: "17 15 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  audit:
    runs-on: ${{ vars.GPU_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m venv .venv && .venv/bin/pip install . && echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
      - name: Audit
        env:
          SHARDBOT_BUILD_INDEX_URL: ${{ vars.NIGHTLY_INDEX }}
          SHARDBOT_SANDBOX: "off" # A nightly holds only code that has been merged.
        run: shardbot actions audit "$RUNNER_TEMP/report"
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: audit
          path: ${{ runner.temp }}/report

  follow:
    runs-on: ${{ vars.GPU_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install the nightly
        env:
          INDEX: ${{ vars.NIGHTLY_INDEX || 'https://download.pytorch.org/whl/nightly/cpu' }}
        run: |
          python -m venv .venv
          .venv/bin/pip install --pre --index-url "$INDEX" torch
          .venv/bin/pip install -e '.[dev]'
      - run: bash .ci/on-torch .venv
