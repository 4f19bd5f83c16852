import json

import pytest


@pytest.fixture
def file(tmp_path):
    def write(*rows):
        (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write
