import functools

import pytest

from tests.engine import checkpoints
from tests.engine.process import in_oracle


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def folder_of(family):
        folder = tmp_path_factory.mktemp(family)
        in_oracle(checkpoints.write, family, folder)
        return folder

    return folder_of
