"""What users type in --hf-overrides, through vLLM's own ModelConfig."""

import pytest
from vllm.config import ModelConfig

from tests.formats.samples import LLAMA3_SCALING, MODELS, config, write_json
from vllm_hwplugin import hf_overrides, patches
from vllm_hwplugin.errors import BadInput
from vllm_hwplugin.formats.hf import build_config

THETA = {"rope_theta": 500000.0}
MISTRAL = config("mistral", 500000.0, 4096, architectures=["MistralForCausalLM"])
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


@pytest.fixture(scope="module")
def model_config(tmp_path_factory):
    patches.complete_rope_overrides()
    patches.complete_rope_overrides()
    folder = write_json(tmp_path_factory.mktemp("model") / "config.json", MISTRAL).parent
    with pytest.MonkeyPatch.context() as patch:  # vLLM starts a process to inspect a model class.
        patch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda run: run())
        yield lambda typed: ModelConfig(str(folder), skip_tokenizer_init=True, hf_overrides=typed)


@pytest.mark.parametrize(
    "typed",
    [
        {"rope_parameters": YARN},
        {"rope_scaling": YARN},
        {"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 4096}},
        {"rope_parameters": {"rope_type": "YaRN", "factor": 4, "beta_fast": None}},
        {
            "rope_parameters": {"rope_type": "yarn", "factor": None},
            "max_position_embeddings": 16384,
        },
        {"rope_parameters": YARN | THETA, "max_position_embeddings": 16384},
        {"rope_scaling": YARN, "rope_theta": 5e5},
    ],
)
def test_every_spelling_of_yarn_keeps_theta_and_stretches_the_limit(model_config, typed):
    result = model_config(typed)
    assert result.hf_config.rope_parameters == YARN | THETA
    assert result.max_model_len == 16384
    assert result.hf_overrides == typed


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ({"rope_theta": 1e6}, {"rope_type": "default", "rope_theta": 1e6}),
        ({"rope_parameters": {"rope_theta": 1e6}}, {"rope_type": "default", "rope_theta": 1e6}),
        ({"rope_scaling": None}, {"rope_type": "default"}),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, {"rope_type": "linear", "factor": 2}),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, {"rope_type": "dynamic", "factor": 2}),
        ({"rope_scaling": {"type": "ntk", "factor": 2}}, {"rope_type": "ntk", "factor": 2}),
    ],
)
def test_other_overrides(model_config, typed, expected):
    result = model_config(typed | {"num_hidden_layers": 3, "extra": {"a": 1}}).hf_config
    assert result.rope_parameters == THETA | expected
    assert isinstance(result.rope_parameters.get("factor", 1.0), float)  # vLLM needs a float.
    assert (result.num_hidden_layers, result.extra) == (3, {"a": 1})


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ({"rope_scaling": {"type": "yran", "factor": 4}}, "'yran' is none of"),
        ({"rope_scaling": {"type": "yarn"}}, "yarn scaling needs factor"),
        ({"rope_scaling": {"factor": 4}}, "needs a rope_type"),
        ({"rope_scaling": YARN | {"factor": "4"}}, "factor must be a positive number"),
        ({"rope_scaling": YARN | {"type": "linear"}}, "disagree"),
        ({"rope_scaling": "yarn"}, "JSON object"),
        ({"rope_scaling": YARN | THETA, "rope_theta": 1e6}, "rope_theta is given twice"),
    ],
)
def test_refusals_name_the_cause(model_config, typed, cause):
    with pytest.raises(ValueError, match=cause):
        model_config(typed)


def overridden(name, typed):
    result = build_config(MODELS[name], name)
    rest = hf_overrides.apply_rope(result, typed)
    assert not hf_overrides.touches_rope(rest)
    return result.get_text_config()


def test_a_single_key_changes_only_itself():
    result = overridden("llama3.2", {"rope_scaling": {"factor": 8}})
    assert result.rope_parameters == LLAMA3_SCALING | THETA | {"factor": 8}


def test_a_new_type_replaces_the_models_scaling():
    assert overridden("llama3.2", {"rope_scaling": YARN}).rope_parameters == YARN | THETA


@pytest.mark.parametrize("nested", [True, False])
def test_multimodal_models_keep_theta_and_sections(nested):
    typed = {"rope_scaling": {"type": "yarn", "factor": 2}}
    result = overridden("qwen3-vl", {"text_config": typed} if nested else typed)
    assert result.max_position_embeddings == 65536
    assert result.rope_parameters == {
        "rope_type": "yarn",
        "factor": 2,
        "original_max_position_embeddings": 32768,
        "rope_theta": 5e6,
        "mrope_section": [24, 20, 20],
    }


def test_ropes_per_layer_type_are_changed_by_name():
    result = overridden("gemma3", {"rope_parameters": {"full_attention": {"factor": 4}}})
    assert result.rope_parameters == {
        "full_attention": {"rope_type": "linear", "factor": 4, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    with pytest.raises(BadInput, match="name the one to change"):
        overridden("gemma3", {"rope_theta": 5e5})
