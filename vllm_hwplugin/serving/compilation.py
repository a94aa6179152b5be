"""How the model is compiled by default."""

from vllm.config import CompilationMode, VllmConfig


def configure(config: VllmConfig) -> None:
    compilation = config.compilation_config
    if config.device_config.device_type != "cpu" or config.optimization_level == 0:
        # The vendors' compilers have met none of our graphs, so accelerators run eagerly.
        compilation.mode = CompilationMode.NONE
    elif compilation.mode not in (CompilationMode.NONE, CompilationMode.STOCK_TORCH_COMPILE):
        # vLLM's own mode needs its C++ kernels.
        compilation.mode = CompilationMode.DYNAMO_TRACE_ONCE
    compilation.ir_enable_torch_wrap = False
