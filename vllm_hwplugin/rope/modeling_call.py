"""The function that takes the place of a Transformers model's own."""

from collections.abc import Callable
from typing import Any

from torch import Size

from vllm_hwplugin.rope.modeling_probe import Proof
from vllm_hwplugin.rope.vision import has_row_for_each_token


def original_of(function: Callable) -> Callable:
    return getattr(function, "hwplugin_original", function)


def replacement(original: Callable, proof: Proof) -> Callable:
    """A function with the arguments of `original`, which still gets the calls outside the proof."""
    names, key_name, default_dim = proof.parameters, proof.key_name, proof.default_unsqueeze_dim
    has_usual_order = names[1:4] == (key_name, "cos", "sin")
    reads_first_half, keeps_dtype = proof.meaning.rows == "first half", proof.keeps_dtype
    ropes = {
        shape: (proof.meaning.rope(heads_first), -2 if heads_first else -3)
        for shape, heads_first in proof.heads_first.items()
    }

    def rotate(*args: Any, **kwargs: Any) -> Any:
        if has_usual_order and len(args) == 4 and not kwargs:
            (query, key, cos, sin), dim, has_others = args, default_dim, False
        else:
            given = dict(zip(names, args, strict=False), **kwargs)
            query, cos, sin = given.pop(names[0]), given.pop("cos"), given.pop("sin")
            key = given.pop(key_name, None) if key_name else query
            dim = given.pop("unsqueeze_dim", default_dim)
            has_others = any(value is not None for value in given.values())

        shape, rows, dtype = query.shape, cos.shape, query.dtype
        rope, seq_dim = ropes.get((dim, len(shape), len(rows)), (None, 0))
        if (
            rope is None
            or has_others
            or key is None
            or key.dtype != dtype
            or not (keeps_dtype or cos.dtype == dtype)
            or not has_row_for_each_token(rows, shape, seq_dim)
            or not _differ_in_heads_at_most(shape, key.shape, seq_dim)
        ):
            return original(*args, **kwargs)
        if reads_first_half:
            cos, sin = cos[..., : rows[-1] // 2], sin[..., : rows[-1] // 2]
        if key_name:
            return rope.apply(cos, sin, query, key)
        return rope.apply(cos, sin, query, None)[0]

    vars(rotate)["hwplugin_original"] = original
    return rotate


def _differ_in_heads_at_most(query: Size, key: Size, seq_dim: int) -> bool:
    return (
        len(query) == len(key)
        and query[-1] == key[-1]
        and query[seq_dim] == key[seq_dim]
        and (len(query) == 3 or query[0] == key[0])
    )
