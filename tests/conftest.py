import os

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
# Tests of this process may load a simulated accelerator, which `auto` would then choose.
os.environ["HWPLUGIN_DEVICE"] = "cpu"
