"""torch.compile: one graph for every token count, with the eager numbers."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from hwplugin_ops.rope import Rope, RopeSpec, call_counts, sectioned_axes
from tests.ops.rope.helpers import assert_rounded_once, make_positions, make_table, oracle, random

SPEC = RopeSpec(128, 64, axes=sectioned_axes([8, 12, 12]))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def attention_input(rope, rows_rope):
    def forward(positions, table, fused):
        query, key, _ = (fused * 1).split(256, dim=-1)
        new_query, _ = rope.apply(positions, table, query, key)
        cos, sin = rope.gather(positions, table)
        by_rows, _ = rows_rope.apply(cos, sin, query.unflatten(1, (2, 128)), None)
        rope.apply_(positions, table, query, key)
        return new_query, by_rows.flatten(1), query

    return forward


def test_one_graph_serves_every_token_count(target):
    compiler = CompileCounterWithBackend("aot_eager")
    forward = attention_input(target.rope(SPEC), target.rows_rope(widened=True))
    compiled = torch.compile(forward, backend=compiler, fullgraph=True)
    for tokens in (5, 9):
        x = random(tokens, 768)
        positions, table, fused = target.put(make_positions(SPEC, tokens), make_table(64), x)
        torch._dynamo.mark_dynamic(positions, 1)
        torch._dynamo.mark_dynamic(fused, 0)
        before = call_counts["cpu"]
        exact = oracle(SPEC, positions, table, x[:, :256].unflatten(1, (2, 128)))
        for result in compiled(positions, table, fused):
            assert_rounded_once(result, exact, x[:, :256])
        assert call_counts["cpu"] - before == (3 if target.backend == "cpu" else 0)
    assert compiler.frame_count == 1


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_compiled_call_still_names_a_position_past_the_table(backend):
    apply = torch.compile(Rope(RopeSpec(64, 64), backend).apply, backend="eager", fullgraph=True)
    with pytest.raises(IndexError, match=r"position 40 .* below 40"):
        apply(torch.tensor([0, 40]), make_table(64), random(2, 64), None)


@pytest.mark.parametrize("operator", ["rope", "rope_"])
def test_the_operators_declare_their_writes_and_strides(operator):
    rope = Rope(RopeSpec(64, 64), "cpu")
    settings = (rope._apply if operator == "rope" else rope._apply_).settings
    query, key = random(2, 5, 64).transpose(0, 1), random(5, 128)[:, :64]
    arguments = settings, torch.arange(5), make_table(64), query, key
    checks = ("test_schema", "test_faketensor")
    report = torch.library.opcheck(
        getattr(torch.ops.hwplugin, operator), arguments, test_utils=checks
    )
    assert set(report.values()) == {"SUCCESS"}
