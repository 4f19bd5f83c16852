"""Rules of the source that no linter has."""

import ast
from collections import Counter
from pathlib import Path

from pipeline.methods import METHODS

PACKAGE = Path(__file__).parents[1] / "pipeline"
TREES = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}


def test_a_class_name_has_one_meaning():
    names = Counter(node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_no_code_lists_the_methods():
    """KTO stands for any method that is added: only its own declaration spells its name."""
    assert "kto" in METHODS
    naming = [
        path
        for path, tree in TREES.items()
        if any(isinstance(node, ast.Constant) and node.value == "kto" for node in ast.walk(tree))
    ]
    assert naming == ["methods/kto.py"]
