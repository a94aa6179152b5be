"""The few sizes that an accelerator sees: it compiles every operation anew for each shape."""

from vllm.config import VllmConfig

from hwplugin_ops.attention import Buckets


def _ladder(rungs: tuple[int, ...], top: int) -> tuple[int, ...]:
    return (*(rung for rung in rungs if rung < top), top)


def buckets_for(config: VllmConfig) -> Buckets | None:
    if config.device_config.device_type == "cpu":
        return None
    # Small steps are bound by reading the weights, so their padding costs little.
    small, doubling = (1, 4, 16, 64), tuple(128 << step for step in range(20))
    scheduler = config.scheduler_config
    return Buckets(
        tokens=_ladder(small + doubling, scheduler.max_num_batched_tokens),
        sequences=_ladder((*small, 256), scheduler.max_num_seqs),
        context=_ladder(doubling, config.model_config.max_model_len),
    )
