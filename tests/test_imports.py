"""Importing align leaves the process as it was. Run as a script, this prints what the imports changed."""

import ast
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import warnings
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Alembic runs its env.py as a script, in the middle of a migration.
FILES = sorted(file for file in (ROOT / "pipeline").rglob("*.py") if file.parts[-2:] != ("migrations", "env.py"))


def import_libraries():
    """Runs the package's own import statements for all that is not the package, so that their effects come first."""
    for file in FILES:
        for node in ast.parse(file.read_bytes()).body:
            if (
                isinstance(node, ast.Import | ast.ImportFrom)
                and ast.unparse(node).split()[1].split(".")[0] != "pipeline"
            ):
                exec(ast.unparse(node), {})


def process_state():
    import matplotlib
    import torch
    import transformers

    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    configured = [each for each in loggers if isinstance(each, logging.Logger)]
    return {
        "environment": dict(os.environ),
        "folder": os.getcwd(),
        "sys.path": list(sys.path),
        "import hooks": [*sys.meta_path, *sys.path_hooks],
        "sys": [sys.excepthook, sys.stdout, sys.stderr, sys.getrecursionlimit()],
        "warnings": list(warnings.filters),
        "logging": {
            each.name: (each.level, list(each.handlers), list(each.filters))
            for each in configured
            if each.level or each.handlers or each.filters
        },
        "signals": {number: signal.getsignal(number) for number in signal.Signals},
        "threads": threading.enumerate(),
        "matplotlib": dict.copy(matplotlib.rcParams),
        "torch": [
            *(torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
            *(torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled()),
            *(torch.backends.mkldnn.enabled, torch.backends.cudnn.benchmark, torch.get_rng_state().tolist()),
        ],
        "attention": sorted(transformers.AttentionInterface()),
        "progress bars": transformers.logging.is_progress_bar_enabled(),
    }


def changes_by_importing():
    import_libraries()
    process_state()  # which itself imports
    before, changes = process_state(), {}
    for file in FILES:
        import_module(".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"))
        after = process_state()
        changes |= {part: f"by {file.name} or what it imports" for part in after if after[part] != before[part]}
        before = after
    return changes


@pytest.mark.heavy
def test_no_import_changes_the_process():
    # What an earlier test has set would hide an import that sets the same.
    environment = {
        name: os.environ[name] for name in ("PATH", "HOME", "HF_HOME", "HF_HUB_OFFLINE") if name in os.environ
    }
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    run = subprocess.run([sys.executable, "-P", __file__], env=environment, stdout=subprocess.PIPE, check=True)
    assert json.loads(run.stdout) == {}


if __name__ == "__main__":
    print(json.dumps(changes_by_importing()))
