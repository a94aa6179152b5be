import numpy as np
import pytest

from vllm_hwplugin.serving.speculation import propose


@pytest.mark.parametrize(
    ("tokens", "shortest", "longest", "expected"),
    [
        ([1, 2, 3, 4, 5, 1, 2], 2, 4, [3, 4, 5]),
        ([1, 2, 3, 4, 5, 9, 2], 2, 4, []),
        ([1, 2, 3, 4, 5, 9, 2], 1, 4, [3, 4, 5]),
        ([1, 2, 7, 7, 7, 9, 2, 8, 8, 1, 2], 1, 4, [7, 7, 7]),  # the longer match wins
        ([1, 2, 7, 7, 7, 9, 2, 8, 8, 1, 2], 1, 1, [8, 8, 1]),  # then the later one
        ([3, 4, 3, 4], 2, 2, [3, 4, 3]),
        ([3], 1, 4, []),
    ],
)
def test_propose(tokens, shortest, longest, expected):
    assert propose(np.array(tokens), shortest, longest, 3) == expected
