from functools import cache

import pytest


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    from tests.scaling.runs import prepare

    return prepare(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="session")
def alone(runs, tmp_path_factory):
    """The folder of a stage that ran unbroken in one process: the answer that everything here is compared with."""

    @cache
    def result(stage, **changes):
        out = tmp_path_factory.mktemp("alone") / stage
        runs[stage].but(**changes)(out)
        return out

    return result
