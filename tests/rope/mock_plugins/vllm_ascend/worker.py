from vllm_ascend.utils import register_ascend_customop


class NPUWorker:
    def __init__(self, vllm_config=None):
        register_ascend_customop(vllm_config)
