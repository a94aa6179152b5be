"""What our platform cannot compute. Each is refused at start-up, by name."""

from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from vllm.config import VllmConfig

KV_CACHE_DTYPES = ("auto", "float16", "bfloat16", "int8_per_token_head")
QUANTIZATIONS = (None, "hwplugin_gguf")
MODEL_STOP_TOKENS = 16  # kept free for those that vLLM adds to a request's own


def refuse(feature: str) -> NoReturn:
    raise ValueError(f"vllm-hwplugin does not support {feature}")


def _refuse_any(features: dict[str, object]) -> None:
    if used := [name for name, is_used in features.items() if is_used]:
        refuse("; ".join(used))


def check_config(config: "VllmConfig") -> None:
    parallel, offload = config.parallel_config, config.offload_config
    features: dict[str, object] = dict.fromkeys(
        config._get_standalone_cpu_model_runner_unsupported_features(), True
    )
    features.pop("speculative decoding", None)  # our runner adds it
    features |= {
        "data parallelism (start one server for each replica)": parallel.data_parallel_size > 1,
        "expert parallelism": parallel.enable_expert_parallel,
        "KV cache transfer or offloading": config.kv_transfer_config
        or config.cache_config.kv_offloading_size,
        "encoder cache transfer": config.ec_transfer_config,
        "offloading weights": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        **_cache_dtype(config.cache_config.cache_dtype),
    }
    if model := config.model_config:
        features |= {
            "state-space (Mamba) and linear-attention layers": model.is_hybrid
            or model.is_attention_free,
            "encoder-decoder models": model.is_encoder_decoder,
            f"{model.quantization} quantisation (use unquantised weights or a GGUF file)": (
                model.quantization not in QUANTIZATIONS
            ),
        }
    if speculation := config.speculative_config:
        features |= {
            f"speculation by {speculation.method} (ngram works)": speculation.method != "ngram",
            "speculation with pipeline parallelism": parallel.pipeline_parallel_size > 1,
            "speculation with watermarking": config.watermark_config,
            "speculation with trace replay": model.enable_trace_replay,
            "speculation with sampling masks": model.return_sampling_mask,
        }
    _refuse_any(features)


def check_attention(selected_backend: Any, layer: Any) -> None:
    """`layer` is what vLLM tells a platform about one attention layer."""
    backend = getattr(selected_backend, "name", "CUSTOM")
    _refuse_any(
        {
            f"the attention back end {backend}": backend != "CUSTOM",
            "sparse attention": layer.use_sparse,
            "attention in both directions within an image (--language-model-only serves "
            "the model without images)": layer.use_mm_prefix,
            "reference sliding-window attention": layer.use_rswa,
            "cross-attention": layer.attn_type == "encoder_decoder",
            **_cache_dtype(layer.kv_cache_dtype or "auto"),
        }
    )


def check_request(params: Any) -> None:
    """The sampler has room for only so many ids. It finds out in the worker, and ends it."""
    from vllm.exceptions import VLLMValidationError
    from vllm.v1.worker.cpu import logits_processors as room

    limits = {
        "allowed_token_ids": room.MAX_NUM_ALLOWED_TOKEN_IDS,
        "logit_bias": room.MAX_NUM_LOGIT_BIAS_TOKENS,
    }
    if getattr(params, "min_tokens", 0):
        limits["stop_token_ids"] = room.MAX_NUM_STOP_TOKEN_IDS - MODEL_STOP_TOKENS
    for name, limit in limits.items():
        if (count := len(getattr(params, name, None) or ())) > limit:
            raise VLLMValidationError(f"{name} has {count} entries; the limit is {limit}")


def _cache_dtype(dtype: str) -> dict[str, object]:
    name = f"the KV cache type {dtype} (choose from {', '.join(KV_CACHE_DTYPES)})"
    return {name: dtype not in KV_CACHE_DTYPES}
