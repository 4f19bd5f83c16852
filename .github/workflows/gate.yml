# An example to copy: train a small model, and let CI refuse it unless it is better and nothing has got worse.
name: gate

on:
  workflow_dispatch:
  pull_request:
    paths: [configs/gate.yaml, data/honesty/**]

permissions:
  contents: read

env:
  MODEL: HuggingFaceTB/SmolLM2-135M

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install --constraint constraints.txt .
      - name: Train, compare and export
        shell: bash  # with pipefail, so that exit status 4 fails the job
        run: align run configs/gate.yaml --out runs/gate --set "sft.model=$MODEL" | sed 's/^/    /' | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Keep the report, also of a model that was refused
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: report
          path: runs/gate/eval
      - uses: actions/upload-artifact@v4
        with:
          name: model
          path: runs/gate/export
