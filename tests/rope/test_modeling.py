"""The Transformers route takes over what our kernel equals, and nothing else."""

import importlib

import pytest
import torch
import transformers

from hwplugin_ops.rope import call_counts
from tests import simulator
from vllm_hwplugin.rope import modeling
from vllm_hwplugin.rope.modeling_dynamic import fix_dynamic_bases
from vllm_hwplugin.rope.modeling_probe import prove, rebuilt

TINY = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "attn_implementation": "eager",
}
TOKENS = torch.arange(2, 16).view(2, 7)


@pytest.fixture
def build():
    """Builds tiny models, and afterwards gives Transformers its functions back."""
    models = []

    def build(model_type, **settings):
        if model_type not in transformers.CONFIG_MAPPING:
            pytest.skip(f"this Transformers has no {model_type}")
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **TINY | settings)
        models.append(transformers.AutoModel.from_config(config).eval())
        return models[-1]

    yield build
    for model in models:
        modeling.route(model, switched_off=True)


def file_of(model_type):
    return importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")


@torch.inference_mode()
def run(model, device="cpu"):
    return model(TOKENS.to(device), use_cache=False).last_hidden_state.cpu()


@pytest.mark.parametrize(
    ("model_type", "settings", "calls"),
    [
        ("llama", {"num_key_value_heads": 1}, 2),
        ("phi3", {"partial_rotary_factor": 0.5}, 2),
        ("gpt_neox", {"rotary_pct": 0.5}, 2),
        ("cohere", {}, 2),
        ("glm", {}, 2),
        ("ernie4_5", {}, 2),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1}, 2),
        ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"]}, 2),
        ("gptj", {"rotary_dim": 32}, 4),
    ],
)
def test_a_routed_model_computes_the_same_on_our_kernel(build, model_type, settings, calls):
    model = build(model_type, **settings)
    expected = run(model)

    (routed,) = modeling.route(model)
    before = call_counts["cpu"]
    actual = run(model)

    assert routed.reason is None and routed.uses == 2
    assert call_counts["cpu"] - before == calls
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("device", "operator"), [("hpu", "hpu::rotary_pos_embedding"), ("npu", "npu::npu_rotary_mul")]
)
def test_on_an_accelerator_each_layer_calls_the_vendors_kernel(build, device, operator):
    model = build("llama")
    expected = run(model)
    modeling.route(model)

    with simulator.record() as log:
        actual = run(model.to(device), device)

    assert log.ops[operator] == 4
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)


def test_a_function_that_turns_the_other_way_is_left_alone(build):
    model = build("nanochat")
    original = file_of("nanochat").apply_rotary_pos_emb

    (routed,) = modeling.route(model)

    assert "something other" in routed.reason
    assert file_of("nanochat").apply_rotary_pos_emb is original


def test_a_function_that_reorders_channels_is_not_proven():
    assert prove(file_of("deepseek_v3").apply_rotary_pos_emb_interleave) is None


def test_rows_whose_halves_differ_are_left_alone(build):
    model, file = build("llama"), file_of("llama")
    modeling.route(model)

    class UnevenRotaryEmbedding(file.LlamaRotaryEmbedding):
        def forward(self, x, position_ids):
            cos, sin = super().forward(x, position_ids)
            return cos, sin * torch.linspace(0, 1, 64)

    model.rotary_emb = UnevenRotaryEmbedding(model.config)
    (routed,) = modeling.route(model)

    assert "share one angle" in routed.reason
    assert file.apply_rotary_pos_emb is modeling.original_of(file.apply_rotary_pos_emb)


def test_a_caller_that_must_cut_the_rows_short_is_left_alone(build):
    model = build("llama")
    model.layers[1].self_attn.head_dim = 48

    (routed,) = modeling.route(model)

    assert "share one angle" in routed.reason


def test_a_function_that_another_feeds_is_left_alone():
    """Gemma 4's vision tower cuts its rows in two, for the function that its text model calls."""
    if "gemma4" not in transformers.CONFIG_MAPPING:
        pytest.skip("this Transformers has no gemma4")
    config = transformers.AutoConfig.for_model("gemma4", vision_config={"num_hidden_layers": 1})
    with torch.device("meta"):
        text = transformers.AutoModel.from_config(config.text_config)
        both = torch.nn.ModuleList([text, transformers.AutoModel.from_config(config.vision_config)])

    assert [routed.reason for routed in modeling.route(text)] == [None]
    assert all(routed.reason for routed in modeling.route(both))


def test_calls_outside_the_proof_go_to_the_original(build):
    modeling.route(build("llama"))
    ours = file_of("llama").apply_rotary_pos_emb
    query, rows = torch.randn(2, 3, 5, 64), torch.randn(2, 5, 32).repeat(1, 1, 2)
    calls = {
        "float32 rows promote the query": (query.bfloat16(), query.bfloat16(), rows, rows),
        "one row for all tokens": (query, query, rows[:, :1], rows[:, :1]),
        "one key for the batch": (query, query[:1], rows, rows),
        "another unsqueeze_dim": (query[:, :2], query[:, :2], rows, rows, 0),
    }
    before = call_counts.total()
    for name, arguments in calls.items():
        assert all(map(torch.equal, ours(*arguments), modeling.original_of(ours)(*arguments))), name

    assert call_counts.total() == before


def test_the_route_compiles_to_one_graph_and_leaves_its_inputs(build):
    torch.compiler.reset()
    modeling.route(build("llama"))
    ours = file_of("llama").apply_rotary_pos_emb
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    before = call_counts["cpu"]

    for tokens, stance in ((5, "default"), (9, "fail_on_recompile")):
        query, key = (torch.randn(1, tokens, heads, 64).transpose(1, 2) for heads in (4, 2))
        cos, sin = (torch.randn(1, tokens, 32).repeat(1, 1, 2) for _ in range(2))
        with torch.compiler.set_stance(stance):
            actual = compiled(query, key, cos, sin)
        torch.testing.assert_close(actual, modeling.original_of(ours)(query, key, cos, sin))

    assert call_counts["cpu"] - before == 2


@pytest.mark.parametrize("model_type", ["llama", "cohere"])
def test_dynamic_ntk_does_not_depend_on_the_rest_of_the_batch(build, model_type):
    settings = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}
    model = build(model_type, max_position_embeddings=32, **settings)
    positions, x = torch.tensor([[5, 31, 32, 63]]), torch.zeros(1)
    alone = [torch.stack(rebuilt(model.rotary_emb)(x, each)) for each in positions.split(1, dim=1)]

    fix_dynamic_bases(model, max_model_len=64)
    with simulator.record() as log:
        together = model.rotary_emb.to("hpu")(x.to("hpu"), positions.to("hpu"))

    assert log.syncs == 0
    torch.testing.assert_close(torch.stack(together).cpu(), torch.cat(alone, 2), rtol=0, atol=2e-5)


def test_dynamic_ntk_by_layer_type_is_refused_past_the_trained_length(build):
    if not hasattr(transformers.PretrainedConfig, "standardize_rope_params"):
        pytest.skip("this Transformers has no settings by layer type")
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    kinds = ["sliding_attention", "full_attention"]
    model = build(
        "gemma3_text",
        max_position_embeddings=32,
        layer_types=kinds,
        rope_parameters={kind: dict(dynamic) for kind in kinds},
    )
    fix_dynamic_bases(model, max_model_len=32)
    with pytest.raises(ValueError, match="--max-model-len 32"):
        fix_dynamic_bases(model, max_model_len=64)
