"""Cases with the rope settings of a user's model."""

from collections.abc import Iterator
from typing import Any

from vllm_hwplugin.formats import hf, hf_rope
from vllm_hwplugin.formats.rope import Rope
from vllm_hwplugin.parity.cases import Case

VARIANTS = {"default": "plain", "dynamic": "dynamic-ntk", "proportional": "gemma4"}
LENGTH = 2048


def cases_of(model: str, trust_remote_code: bool) -> list[Case]:
    ropes = hf_rope.read_ropes(hf.load_config(model, trust_remote_code))
    return [case for layers, rope in ropes.items() for case in _cases(f"{model}, {layers}", rope)]


def _cases(name: str, rope: Rope) -> Iterator[Case]:
    settings: dict[str, Any] = {
        "partial_rotary_factor": rope.rotary_dim / rope.head_size
    } | rope.parameters
    variant = VARIANTS.get(rope.rope_type, rope.rope_type)
    if rope.sections:
        settings |= {"mrope_section": list(rope.sections), "mrope_interleaved": rope.interleaved}
        variant = "mrope" if variant in ("plain", "yarn") else variant
    # With these types stock vLLM drops some settings, or crashes on them.
    oracle = "transformers" if rope.rope_type in ("linear", "yarn", "longrope") else "vllm"

    # A config does not say how channels pair, so both ways are tried.
    forms = [(True, min(LENGTH, rope.max_position)), (False, min(LENGTH, rope.max_position))]
    if variant == "longrope":
        trained = settings["original_max_position_embeddings"]
        forms = [(True, trained), (True, min(trained + 1, rope.max_position))]
    for neox, length in forms:
        sizes = rope.head_size, (8, 2), rope.max_position
        yield Case(name, variant, *sizes, settings, neox, length, oracle=oracle)
