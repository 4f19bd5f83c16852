"""What a run chooses for itself as it starts. A resumed run reads that back, whatever has changed since."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pipeline.distributed.world import World
from pipeline.outputs.changes import PROGRESS
from pipeline.outputs.workspace import write_json

T = TypeVar("T")


class Choices:
    def __init__(self, folder: Path, world: World) -> None:
        self.path, self.world = folder / PROGRESS / "choices.json", world
        self.made: dict[str, Any] = world.once(lambda: json.loads(self.path.read_bytes()) if self.path.exists() else {})

    def choose(self, name: str, work: Callable[[], T]) -> T:
        """`work` returns JSON values. Every process calls this together."""
        if name not in self.made:
            self.made[name] = work()
            self.world.once(self.save)
        chosen: T = self.made[name]
        return chosen

    def save(self) -> None:
        self.path.parent.mkdir(exist_ok=True)
        write_json(self.path, self.made)
