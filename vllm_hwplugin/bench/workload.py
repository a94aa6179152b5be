"""What is measured: real models' settings, and tensors that lie as those models pass them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from vllm_hwplugin.parity import layers, oracles
from vllm_hwplugin.parity.cases import Case, named, rope

QUICK_TOKENS = (1, 64, 4096)
FULL_TOKENS = (1, 8, 64, 512, 4096, 32768)
# Token counts whose query and key would take more than this are left out.
MOST_BYTES = 1 << 30
CHECKED_TOKENS = 8
# Of the largest value: stock vLLM's bfloat16 arithmetic passes, a wrong rotation is off by about 1.
TOLERANCE = 0.03

# One for each kind of kernel call. The plot shows these.
QUICK_CASES = ("Qwen3-8B", "DeepSeek-V3", "Qwen2.5-VL-7B", "Llama in Transformers")
OTHER_CASES = (
    *("Llama-3.1-8B", "gemma-3-27b", "gpt-oss-20b", "gemma-4-26B-A4B", "fixed NTK"),
    *("Hunyuan-A13B", "internlm2.5-7b", "Phi-3.5-mini long", "DeepSeek-V4-Flash compressed"),
    *("Qwen3-VL-32B", "Ling-3.0-flash-VL", "ERNIE-4.5-VL", "Llama-4-Scout vision", "vision tower"),
)
OTHER_SHAPES = (
    Case("SmolLM2-135M", "plain", 64, (9, 3), 8192, rope("default", 1e5)),
    Case(
        "GLM-4-9B",
        "plain",
        128,
        (32, 2),
        32768,
        rope("default", 1e4, partial_rotary_factor=0.5),
        False,
    ),
)
# DeepSeek's attention rotates the last channels of a query head, and of its compressed key.
MLA_QUERY_EXTRA, MLA_KEY_EXTRA = 128, 512


def built_in_cases(full: bool) -> list[Case]:
    cases = [named(name) for name in QUICK_CASES]
    if full:
        cases += [*map(named, OTHER_CASES), *OTHER_SHAPES]
    return [replace(case, max_model_len=min(case.max_position, FULL_TOKENS[-1])) for case in cases]


def token_counts(case: Case, wanted: Sequence[int], dtype: torch.dtype) -> list[int]:
    if case.variant == "llama4-vision":  # It takes whole images.
        image = case.max_position + 1
        wanted = [image * max(1, round(tokens / image)) for tokens in wanted]
    head_size = case.head_size + (MLA_QUERY_EXTRA if case.variant == "deepseek" else 0)
    token_bytes = sum(case.heads) * head_size * dtype.itemsize
    return sorted({tokens for tokens in wanted if tokens * token_bytes <= MOST_BYTES})


def rotated_width(case: Case) -> int:
    """Llama 4's vision settings give the width for one of an image's two axes."""
    return case.rotary_dim * (2 if case.variant == "llama4-vision" else 1)


def takes_positions(case: Case) -> bool:
    return case.variant not in ("transformers", "apply-rotary", "llama4-vision")


@dataclass
class Workload:
    case: Case
    positions: Tensor
    # Both `[tokens, heads, head_size]`.
    query: Tensor
    key: Tensor

    @classmethod
    def make(cls, case: Case, tokens: int, dtype: torch.dtype, device: str) -> "Workload":
        def projection(*shape: int) -> Tensor:
            some = torch.randn(64, *shape, generator=torch.Generator().manual_seed(0)).to(dtype)
            return some[torch.arange(tokens) % 64].to(device)

        (query_heads, key_heads), size = case.heads, case.head_size
        if case.variant == "deepseek":
            query = projection(query_heads, MLA_QUERY_EXTRA + size)[..., -size:]
            key = projection(key_heads, MLA_KEY_EXTRA + size)[..., -size:]
        elif case.variant == "deepseek-v4":
            query, key = projection(query_heads, size), projection(key_heads, size)
        else:
            fused = projection(query_heads + 2 * key_heads, size)
            query, key, _ = fused.split([query_heads, key_heads, key_heads], dim=1)
        if case.variant == "llama4-vision":
            positions = torch.arange(tokens) % (case.max_position + 1)
        else:  # From the middle on: at position 0, doing nothing would pass the check.
            positions = (case.max_model_len // 2 + torch.arange(tokens)) % case.max_model_len
        if "mrope_section" in case.parameters:
            axes = range(1, len(case.parameters["mrope_section"]) + 1)
            positions = torch.stack([positions // axis for axis in axes])
        return cls(case, positions.to(device), query, key)

    def __post_init__(self) -> None:
        tokens = len(self.query)
        self.checked = torch.linspace(0, tokens - 1, min(tokens, CHECKED_TOKENS)).long()
        self._before = [x[self.checked] for x in (self.query, self.key)]
        positions = self.positions[..., self.checked].cpu()
        self._expected = [oracles.by_formula(self.case, positions, x.cpu()) for x in self._before]

    @property
    def rotated_bytes(self) -> int:
        return (
            len(self.query) * sum(self.case.heads) * rotated_width(self.case) * self.query.itemsize
        )

    def arguments(self) -> tuple[Tensor, ...]:
        """What the case's models pass to their layer, or to Transformers' function."""
        case, pair = self.case, (self.query, self.key)
        if case.variant == "llama4-vision":
            return tuple(x.unflatten(0, (-1, case.max_position + 1)) for x in pair)
        if case.variant.startswith("deepseek"):
            return self.positions, *pair
        if takes_positions(case):
            return self.positions, *(x.flatten(1) for x in pair)
        rows = layers.modeling_rows(case, self.positions, self.query)
        if case.variant == "transformers":
            return *(x[None].transpose(1, 2) for x in pair), *rows
        return *pair, *(values[0].chunk(2, dim=-1)[0].contiguous() for values in rows)

    def restore(self) -> None:
        """Undo, for the checked tokens, what calls in place have done."""
        self.query[self.checked], self.key[self.checked] = self._before

    def is_rotated_by(self, call: Callable[[], Any]) -> bool:
        self.restore()
        results = call()
        if self.case.variant == "transformers":
            results = [x.transpose(1, 2) for x in results]
        shapes = self.query.shape, self.key.shape
        return self.is_right(
            [x.reshape(s)[self.checked] for x, s in zip(results, shapes, strict=True)]
        )

    def is_right(self, checked_tokens: Sequence[Tensor]) -> bool:
        """Whether query and key, at the checked tokens, agree with the float64 formula."""
        return all(
            (actual.cpu().double().view_as(exact) - exact).abs().max()
            <= TOLERANCE * exact.abs().max()
            for actual, exact in zip(checked_tokens, self._expected, strict=True)
        )
