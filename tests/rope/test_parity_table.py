"""Every case, back end and dtype against both oracles."""

import pytest

from tests.rope.helpers import HAS_TRANSFORMERS_5
from vllm_hwplugin.parity import table
from vllm_hwplugin.parity.cases import CASES
from vllm_hwplugin.rope.registry import OVERRIDES

TARGETS = [("reference", "cpu"), ("cpu", "cpu"), ("hpu", "hpu"), ("npu", "npu")]


@pytest.mark.parametrize("case", table.available(CASES), ids=lambda case: case.name)
def test_case(case):
    if case.parameters.get("factor", 1) is None and not HAS_TRANSFORMERS_5:
        pytest.skip("the oracle rejects a null factor")
    results = list(table.run(case, TARGETS))

    assert [result for result in results if not result.ok or result.skipped] == []


def test_every_variant_has_a_case():
    assert {cls.variant for cls in OVERRIDES.values()} <= {case.variant for case in CASES}
