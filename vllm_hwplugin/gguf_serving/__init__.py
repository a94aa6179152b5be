"""`vllm serve model.gguf`.

The file's config and tokenizer are written to a small folder in vLLM's cache, which vLLM then
treats as the model. A loader and a quantisation method read the weights from the file itself.
Nothing that reads a GGUF is imported until one is served.
"""

import functools
from pathlib import Path
from typing import Any

from vllm_hwplugin.errors import BadInput

# Of the load format and of the quantisation method. "gguf" belongs to vllm-gguf-plugin.
NAME = "hwplugin_gguf"


@functools.cache
def register() -> None:
    """Name our loader and quantisation method to vLLM. Each process that uses them calls this."""
    from vllm.model_executor.layers.quantization import register_quantization_config
    from vllm.model_executor.model_loader import register_model_loader

    from vllm_hwplugin.gguf_serving.loader import GgufLoader
    from vllm_hwplugin.gguf_serving.packed import PackedConfig

    register_model_loader(NAME)(GgufLoader)
    register_quantization_config(NAME)(PackedConfig)


def redirect(args: Any) -> None:
    """If vLLM's `EngineArgs` name a GGUF file, point them at its folder and at our loader."""
    if not str(args.model).lower().endswith(".gguf") or Path(args.model).is_dir():
        return
    if not {args.load_format, args.quantization} <= {None, "auto", "gguf", NAME}:
        raise BadInput("a GGUF file decides --load-format and --quantization; leave them out")
    from vllm.platforms import current_platform

    from vllm_hwplugin.gguf_serving.folder import prepare

    path = Path(args.model).expanduser().absolute()
    if args.tokenizer == args.model:
        args.tokenizer = None
    folder = prepare(
        path,
        with_tokenizer=args.tokenizer is None and not args.skip_tokenizer_init,
        keep_packed=current_platform.device_type == "cpu",
    )
    register()
    args.served_model_name = args.served_model_name or [str(args.model)]
    args.quantization = None  # The folder's config names it.
    args.model, args.model_weights, args.load_format = str(folder), str(path), NAME
