"""RoPE in float64 NumPy, from the papers' formulas. It shares no code with the plugin or vLLM."""

import numpy as np

from vllm_hwplugin.parity.cases import Case


def rotate(case: Case, positions: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Turn `x` `[tokens, heads, head_size]` by `positions` `[tokens]` or `[3, tokens]`."""
    turn = magnitude(case) * np.exp(1j * angles(case, positions))[:, None]
    pairs = np.arange(turn.shape[-1])
    first, second = (pairs, pairs + len(pairs)) if case.neox else (2 * pairs, 2 * pairs + 1)
    if case.variant == "deepseek-v4":
        first, second = first - 2 * len(pairs), second - 2 * len(pairs)
    turned = (x[..., first] + 1j * x[..., second]) * turn
    result = x.copy()
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


def angles(case: Case, positions: np.ndarray) -> np.ndarray:
    speeds = frequencies(case)
    if case.variant == "llama4-vision":
        row, column = np.divmod(positions, int(case.max_position**0.5))
        both = np.hstack([np.outer(column + 1, speeds), np.outer(row + 1, speeds)])
        return both * (positions < case.max_position)[:, None]  # the class token comes last
    if positions.ndim == 1:
        return np.outer(positions, speeds)
    return positions[axis_of_each_frequency(case)].T * speeds


def axis_of_each_frequency(case: Case) -> np.ndarray:
    sections = case.parameters["mrope_section"]
    axis = np.zeros(sum(sections), dtype=int)
    if case.variant in ("mrope-bailing", "mrope-ernie"):
        spatial = 2 * sections[1]
        axis[0:spatial:2], axis[1:spatial:2] = 1, 2
    elif case.parameters.get("mrope_interleaved"):
        axis[1 : 3 * sections[1] : 3], axis[2 : 3 * sections[2] : 3] = 1, 2
    else:
        axis = np.repeat(np.arange(len(sections)), sections)
    return axis


def frequencies(case: Case) -> np.ndarray:
    settings, width = case.parameters, case.rotary_dim
    kind, theta, factor = settings["rope_type"], settings["rope_theta"], scaling_factor(case)
    index = np.arange(width // 2)
    plain = theta ** (-2.0 * index / width)
    trained = trained_length(case)

    if kind == "linear":
        return plain / factor
    if kind == "proportional":
        index = np.arange(case.head_size // 2)
        return theta ** (-2.0 * index / case.head_size) * (index < width // 2) / factor
    if kind == "ntk":
        return plain / factor ** (((index + 1) / (width / 2)) ** settings.get("mixed_b", 1))
    if kind == "dynamic":
        excess = case.max_position / settings.get("max_trained_positions", case.max_position) - 1
        stretch = settings.get("alpha", 1 + factor * max(excess, 0))
        return plain / stretch ** (2 * index / (width - 2))
    if kind == "longrope":
        is_long = case.max_model_len > trained
        return plain / np.array(settings["long_factor" if is_long else "short_factor"])
    if kind == "llama3":
        turns = trained * plain / (2 * np.pi)
        low, high = settings["low_freq_factor"], settings["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns > low
        return plain * (kept + (1 - kept) / factor)
    if is_yarn(case):
        turns = np.array([settings.get("beta_fast") or 32, settings.get("beta_slow") or 1])
        low, high = width / 2 * np.log(trained / (2 * np.pi * turns)) / np.log(theta)
        if settings.get("truncate", True):
            low, high = np.floor(low), np.ceil(high)
        low, high = max(low, 0), min(high, width - 1)
        slowed = np.clip((index - low) / max(high - low, 1e-3), 0, 1)
        return plain * (1 - slowed + slowed / factor)
    return plain


def magnitude(case: Case) -> float:
    settings, factor = case.parameters, max(scaling_factor(case), 1)
    is_long_rope = settings["rope_type"] == "longrope"
    if not (is_long_rope or is_yarn(case)):
        return 1.0
    if settings.get("attention_factor") is not None:
        return settings["attention_factor"]
    if is_long_rope:
        return np.sqrt(1 + np.log(factor) / np.log(trained_length(case)))
    mscale, all_dim = settings.get("mscale", 1), settings.get("mscale_all_dim", 0)
    if not (mscale and all_dim) and not settings["rope_type"].startswith("deepseek"):
        mscale, all_dim = 1, 0
    return (1 + 0.1 * mscale * np.log(factor)) / (1 + 0.1 * all_dim * np.log(factor))


def is_yarn(case: Case) -> bool:
    return case.parameters["rope_type"].endswith(("yarn", "llama_scaling"))


def trained_length(case: Case) -> int:
    return case.parameters.get("original_max_position_embeddings", case.max_position)


def scaling_factor(case: Case) -> float:
    return case.parameters.get("factor") or case.max_position / trained_length(case)
