import os

from vllm_hwplugin.devices import can_serve

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
if can_serve():
    # Tests of this process may load a simulated accelerator, which `auto` would then choose.
    os.environ["HWPLUGIN_DEVICE"] = "cpu"
