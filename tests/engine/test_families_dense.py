"""The rest of the matrix of families: those with no experts."""

import pytest

from tests.engine import matrix
from tests.engine.published import FAMILIES


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in matrix.SLOW if not FAMILIES[name].is_mixture])
def test_every_stage_equals_the_stock_model(tmp_path, family):
    matrix.check_family(tmp_path, family)
