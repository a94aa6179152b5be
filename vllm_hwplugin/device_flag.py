"""`--device` on vLLM's command line.

vLLM settles its platform before it parses arguments, and its workers are other processes. So
the flag is read early and handed on as HWPLUGIN_DEVICE; the parser only has to accept it.
"""

import argparse
import os
import sys
from pathlib import Path

from vllm_hwplugin.devices import DEVICE_VARIABLE, DEVICES


def is_vllm_command() -> bool:
    """Another program's `--device` is its own."""
    interpreter_arguments = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    runs_module = "-m" in interpreter_arguments and interpreter_arguments[-1].startswith("vllm.")
    return runs_module or Path(sys.argv[0]).name == "vllm"


def export() -> None:
    """Set HWPLUGIN_DEVICE from `--device`, or else from `device:` in the `--config` file."""
    if not is_vllm_command():
        return
    parser = argparse.ArgumentParser(prog="vllm", add_help=False, allow_abbrev=False)
    parser.add_argument("--device")
    parser.add_argument("--config")
    arguments, _ = parser.parse_known_args()
    device = arguments.device or _device_in(arguments.config)
    if device:
        os.environ[DEVICE_VARIABLE] = str(device)


def _device_in(config_file: str | None) -> object:
    import yaml

    if config_file is None:
        return None
    try:
        config = yaml.safe_load(Path(config_file).read_bytes())
    except (OSError, yaml.YAMLError):
        return None  # vLLM reports it when it reads the same file
    return config.get("device") if isinstance(config, dict) else None


def add_to(parser: argparse.ArgumentParser | None) -> None:
    if parser is None or not is_vllm_command() or "--device" in parser._option_string_actions:
        return
    parser.add_argument(
        "--device",
        choices=DEVICES,
        default=argparse.SUPPRESS,
        help="Where vllm-hwplugin serves. `auto` takes a usable Gaudi or Ascend card, leaves any "
        "other platform alone, and otherwise takes the CPU. `cuda` takes only our RoPE.",
    )
