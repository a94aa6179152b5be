"""One tiny random-weight checkpoint for each model family. These run in the oracle's process."""

import torch

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = 2
VOCABULARY = 512
# Weights this large make attention sharp, so that a wrong angle changes the tokens.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
STRETCHED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", **STRETCHED}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED}
MIXED_WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 16,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
    "rope_parameters": {**YARN, "mscale": 0.707, "mscale_all_dim": 0.707},
}

# By family: Transformers' config class, and its settings beyond SIZES.
TEXT_MODELS = {
    "llama3": ("LlamaConfig", {"rope_parameters": LLAMA3}),
    "qwen3_yarn": ("Qwen3Config", {"rope_parameters": YARN}),
    "dynamic_ntk": (
        "MistralConfig",
        {
            "sliding_window": None,
            "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0},
        },
    ),
    "gemma2": ("Gemma2Config", {**MIXED_WINDOWS, "attn_logit_softcapping": 2.0}),
    "gemma3": (
        "Gemma3TextConfig",
        {
            **MIXED_WINDOWS,
            "query_pre_attn_scalar": 16,
            "tie_word_embeddings": True,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            },
        },
    ),
    "gpt_oss": (
        "GptOssConfig",
        {
            **MIXED_WINDOWS,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "rope_parameters": {**YARN, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
        },
    ),
    "phi3": (
        "Phi3Config",
        {
            "original_max_position_embeddings": 64,
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 1e4,
                "original_max_position_embeddings": 64,
                "short_factor": [1 + pair / 32 for pair in range(16)],
                "long_factor": [1 + pair / 2 for pair in range(16)],
            },
        },
    ),
    "deepseek_v2": (
        "DeepseekV2Config",
        {**DEEPSEEK, "q_lora_rank": None, "n_group": 1, "topk_group": 1},
    ),
    "deepseek_v3": (
        "DeepseekV3Config",
        {
            **DEEPSEEK,
            "q_lora_rank": 32,
            "n_group": 2,
            "topk_group": 1,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
        },
    ),
    "bloom_alibi": ("BloomConfig", {}),
}


def _save(config, auto_class, folder):
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith(("bias", "sinks")):  # they start at or near zero, which hides faults
                tensor.normal_(std=2.0 if "sinks" in name else 0.1)
    model.save_pretrained(folder)


def _tokenizer(*special_tokens):
    """A word for each token, `t0` and so on, with the special ones last."""
    import tokenizers
    import transformers

    words = [f"t{index}" for index in range(VOCABULARY - len(special_tokens))]
    vocabulary = {word: index for index, word in enumerate([*words, *special_tokens])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="t0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(list(special_tokens))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="t0", eos_token="t2", split_special_tokens=False
    )


def _text_model(family, folder):
    import transformers

    config_class, settings = TEXT_MODELS[family]
    config = getattr(transformers, config_class)(**{**SIZES, **settings})
    _save(config, transformers.AutoModelForCausalLM, folder)
    _tokenizer().save_pretrained(folder)


def _qwen_vl(family, folder):
    import transformers

    marks = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
    tokenizer = _tokenizer(*marks)
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
    vision = {"depth": 2, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
    vision |= {"out_hidden_size": 128, "initializer_range": 0.15}
    if family == "qwen2_5_vl":
        prefix, patch, video = "Qwen2_5_VL", 14, transformers.Qwen2VLVideoProcessor()
        vision |= {"fullatt_block_indexes": [1], "window_size": 56}
    else:
        prefix, patch, video = "Qwen3VL", 16, transformers.Qwen3VLVideoProcessor()
        vision |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
        rope |= {"mrope_interleaved": True}
    config = getattr(transformers, f"{prefix}Config")(
        text_config={**SIZES, "rope_parameters": rope},
        vision_config=vision,
        tie_word_embeddings=False,
        **dict(zip(names, tokenizer.convert_tokens_to_ids(list(marks)), strict=True)),
    )
    _save(config, transformers.AutoModelForImageTextToText, folder)
    images = transformers.Qwen2VLImageProcessor(
        patch_size=patch, size={"shortest_edge": 64 * 64, "longest_edge": 128 * 128}
    )
    processor = getattr(transformers, f"{prefix}Processor")
    processor(images, tokenizer, video).save_pretrained(folder)


def _llama4(family, folder):
    import transformers

    marks = ("image", "patch", "image_start", "image_end", "tile_x_separator", "tile_y_separator")
    tokenizer = _tokenizer(*(f"<|{mark}|>" for mark in marks))
    text = {**SIZES, "intermediate_size_mlp": 128, "num_local_experts": 2}
    text |= {"attention_chunk_size": 64, "no_rope_layers": [1, 0], "rope_parameters": LLAMA3}
    vision = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 56, "initializer_range": 0.15}
    vision |= dict.fromkeys(
        ["vision_output_dim", "projector_input_dim", "projector_output_dim"], 64
    )
    config = transformers.Llama4Config(
        text_config=text,
        vision_config=vision,
        image_token_index=tokenizer.convert_tokens_to_ids("<|patch|>"),
    )
    _save(config, transformers.AutoModelForImageTextToText, folder)
    images = transformers.Llama4ImageProcessor(size={"height": 56, "width": 56}, max_patches=2)
    transformers.Llama4Processor(images, tokenizer).save_pretrained(folder)


def _encoder(family, folder):
    """ModernBERT: RoPE, attention in both directions, and a window in one of its layers."""
    import transformers

    config = transformers.ModernBertConfig(
        **SIZES, local_attention=16, global_attn_every_n_layers=2, cls_token_id=1, sep_token_id=2
    )
    _save(config, transformers.AutoModel, folder)
    _tokenizer().save_pretrained(folder)


def write(family, folder):
    others = {"qwen2_5_vl": _qwen_vl, "qwen3_vl": _qwen_vl, "llama4": _llama4, "encoder": _encoder}
    others.get(family, _text_model)(family, folder)
