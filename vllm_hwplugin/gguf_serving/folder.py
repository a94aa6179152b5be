"""The folder, in vLLM's cache, that holds a GGUF file's config and tokenizer."""

import contextlib
import hashlib
import json
import tempfile
from pathlib import Path

from vllm import envs

from vllm_hwplugin.formats.gguf_file import GgufFile
from vllm_hwplugin.gguf_serving import NAME, tensors, tokenizer
from vllm_hwplugin.gguf_serving.config import model_config


def prepare(path: Path, *, with_tokenizer: bool, keep_packed: bool) -> Path:
    """Check that the file can be served, and return its folder."""
    file = GgufFile(path)
    config = model_config(file)
    weights = tensors.list_weights(file, config)
    if keep_packed and (packed := tensors.choose_packed(weights, config["tie_word_embeddings"])):
        config["quantization_config"] = {"quant_method": NAME, "modules": packed}

    # Named after all that goes into it, so a changed file or plugin never meets a stale folder.
    sources = [config, file.metadata, with_tokenizer, Path(tokenizer.__file__).read_text("utf-8")]
    digest = hashlib.sha256(json.dumps(sources).encode()).hexdigest()[:24]
    folder = Path(envs.VLLM_CACHE_ROOT, NAME, digest)
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, digest)
        draft.mkdir()
        (draft / "config.json").write_text(json.dumps(config))
        (draft / "generation_config.json").write_text(json.dumps(tokenizer.generation_config(file)))
        if with_tokenizer:
            tokenizer.build_tokenizer(file).save_pretrained(draft)
        with contextlib.suppress(OSError):  # Another server got there first, with the same files.
            draft.rename(folder)
    return folder
