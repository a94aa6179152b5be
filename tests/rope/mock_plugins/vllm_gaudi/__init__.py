def register():
    return "mock_platform.VendorPlatform"


def register_ops():
    import vllm_gaudi.ops.hpu_rotary_embedding  # noqa: F401
