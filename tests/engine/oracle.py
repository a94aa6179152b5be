"""What Transformers computes. These run in the oracle's process."""

import torch


def _load(auto_class, folder):
    import transformers

    auto_class = getattr(transformers, auto_class)
    return auto_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def _continue(model, inputs, count, **options):
    result = model.generate(
        **inputs,
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=-1,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
    return result.sequences[0, -count:].tolist(), torch.cat(result.logits).log_softmax(-1).numpy()


def greedy(folder, prompts, count, **options):
    """For each prompt: the next `count` tokens, and every step's log-probabilities."""
    model = _load("AutoModelForCausalLM", folder)
    batches = [torch.tensor([prompt]) for prompt in prompts]
    inputs = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in batches]
    return [_continue(model, one, count, **options) for one in inputs]


def greedy_with_image(folder, text, image, count):
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(folder)
    inputs = processor(text=[text], images=[image], return_tensors="pt").to(torch.float32)
    return _continue(_load("AutoModelForImageTextToText", folder), inputs, count)


@torch.no_grad()
def logprobs(folder, tokens):
    logits = _load("AutoModelForCausalLM", folder)(torch.tensor([tokens])).logits
    return logits[0].log_softmax(-1).numpy()


@torch.no_grad()
def hidden_states(folder, prompts):
    model = _load("AutoModel", folder)
    return [model(torch.tensor([prompt])).last_hidden_state[0].numpy() for prompt in prompts]


@torch.no_grad()
def write_adapter(base, adapter, merged, seed):
    """A random LoRA adapter in PEFT's format, and the model with it merged into its weights."""
    import json

    from safetensors.torch import save_file

    torch.manual_seed(seed)
    model, rank, targets = _load("AutoModelForCausalLM", base), 8, ["q_proj", "v_proj", "down_proj"]
    tensors = {}
    for name, layer in model.named_modules():
        if name.endswith(tuple(targets)):
            down, up = torch.randn(rank, layer.in_features), torch.randn(layer.out_features, rank)
            tensors[f"base_model.model.{name}.lora_A.weight"] = 0.1 * down
            tensors[f"base_model.model.{name}.lora_B.weight"] = 0.1 * up
            layer.weight += 2 * 0.01 * up @ down
    model.save_pretrained(merged)
    save_file(tensors, adapter / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
