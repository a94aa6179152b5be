"""What the platform cannot compute stops start-up, by name."""

import pytest

from tests.engine.process import Engine

pytestmark = pytest.mark.engine

NGRAM = {"method": "ngram", "num_speculative_tokens": 2}


@pytest.mark.parametrize(
    ("family", "options", "name"),
    [
        ("qwen3_yarn", {"kv_cache_dtype": "fp8"}, "KV cache type fp8 .*int8_per_token_head"),
        ("qwen3_yarn", {"kv_cache_dtype": "int4_per_token_head"}, "type int4_per_token_head"),
        ("qwen3_yarn", {"quantization": "fp8", "dtype": "bfloat16"}, "fp8.* quantisation"),
        ("qwen3_yarn", {"enable_prompt_embeds": True}, "prompt embeddings"),
        ("qwen3_yarn", {"cpu_offload_gb": 1}, "offloading weights"),
        ("qwen3_yarn", {"attention_backend": "FLASH_ATTN"}, "attention back end FLASH_ATTN"),
        ("qwen3_yarn", {"speculative_config": {**NGRAM, "method": "ngram_gpu"}}, "by ngram_gpu"),
        (
            "qwen3_yarn",
            {"speculative_config": NGRAM, "pipeline_parallel_size": 2},
            "speculation with pipeline parallelism",
        ),
        ("deepseek_v2", {"enable_expert_parallel": True}, "expert parallelism"),
    ],
)
def test_refused(checkpoint, family, options, name):
    with pytest.raises(ValueError, match=f"vllm-hwplugin does not support .*{name}"):
        Engine("cpu", checkpoint(family), **options)
