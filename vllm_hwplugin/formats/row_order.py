"""Whether a GGUF's query rows are ordered for the pairing that its architecture implies."""

from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from vllm_hwplugin.errors import Unsupported
from vllm_hwplugin.formats.gguf_file import GgufFile, expand, split_pairs

# Checkpoints of all these pair the two halves of a head. llama.cpp pairs neighbours in the first
# group, so its converter moves their rows.
MOVED_ROWS = ("llama", "granite", "smollm3", "olmo")
_KEPT_ROWS = ("qwen2", "qwen3", "gemma", "gemma2", "gemma3", "olmo2")

_GGUF_NAME = "blk.0.attn_q.weight"
_CHECKPOINT_NAME = "model.layers.0.self_attn.q_proj.weight"
# The cosine between a matrix and its quantised copy is above this even at two bits.
_SAME_WEIGHTS = 0.9


def is_ordered(file: GgufFile, folder: Path) -> bool:
    """Compare the first query head with that of the checkpoint in `folder`."""
    if file.architecture not in MOVED_ROWS + _KEPT_ROWS or _GGUF_NAME not in file.tensors:
        raise Unsupported(f"it is not known for this {file.architecture} file")
    source = _first_head(folder, file.head_size)
    tensor = file.tensors[_GGUF_NAME]
    rows = expand(tensor.data[: file.head_size], tensor)
    if rows.shape == source.shape:
        moved = file.architecture in MOVED_ROWS
        kept_fit, moved_fit = (_cosine(r, source) for r in (rows, split_pairs(rows, len(rows))))
        if max(kept_fit, moved_fit) > _SAME_WEIGHTS:
            return moved == (moved_fit > kept_fit)
    raise Unsupported("the file's weights are not the model's")


def _cosine(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.vdot(first, second) / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-30))


def _first_head(folder: Path, head_size: int) -> np.ndarray:
    for path in sorted(folder.glob("*.safetensors")):
        try:
            with safe_open(path, "pt") as weights:
                if _CHECKPOINT_NAME in weights.keys():  # noqa: SIM118 (not a dict)
                    return weights.get_slice(_CHECKPOINT_NAME)[:head_size].float().numpy()
        except (SafetensorError, OSError) as error:
            raise Unsupported(f"{path.name} cannot be read") from error
    raise Unsupported("the model's weights are not on this machine")
