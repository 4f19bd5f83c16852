"""What `srun` tells a task about the nodes of its step."""

import os
import subprocess
from dataclasses import dataclass

from pipeline.errors import UserError, first_line


@dataclass(frozen=True)
class SlurmStep:
    nodes: int
    node: int  # this one, from 0
    port: int  # it follows from the job's number, so that two jobs can share a node


def current_step() -> SlurmStep | None:
    """None unless `srun` started several tasks."""
    if (tasks := int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))) == 1:
        return None
    if int(os.environ.get("SLURM_STEP_NUM_NODES", 1)) != tasks:
        raise UserError(
            "Slurm started several tasks on one node, and `align run` starts a node's processes itself. "
            "Use --ntasks-per-node=1."
        )
    return SlurmStep(tasks, int(os.environ["SLURM_NODEID"]), 20000 + int(os.environ["SLURM_JOB_ID"]) % 10000)


def first_node() -> str:
    """Slurm writes a list as in gpu[01-04,07], and `scontrol` spells that out."""
    command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]
    except (OSError, subprocess.CalledProcessError) as error:
        raise UserError(
            f"scontrol did not name the first node ({first_line(error)}). Give it as --set launch.main_process_ip=NAME."
        ) from None
