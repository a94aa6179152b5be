"""The questions that need torch or vLLM. Each asks the code that serving itself runs."""

import json
import logging
import tempfile
from dataclasses import asdict
from importlib.util import find_spec
from typing import Any

from vllm_hwplugin import devices
from vllm_hwplugin.doctor.isolation import ProbeFailed
from vllm_hwplugin.errors import BadInput, one_line


def list_devices() -> list[dict[str, Any]]:
    """An accelerator is broken if its software is installed and yet it cannot be used."""
    import torch

    rows = []
    for device, accelerator in devices.ACCELERATORS.items():
        present = find_spec(accelerator.package.partition(".")[0]) is not None
        problem = devices.why_unusable(device) if present else f"needs {accelerator.software}"
        rows.append(_device_row(device, problem, broken=present and problem is not None))
    rows.append(_device_row("cuda", None if torch.cuda.is_available() else "torch finds no GPU"))
    rows.append(_device_row("cpu", None))
    return rows


def _device_row(device: str, problem: str | None, broken: bool = False) -> dict[str, Any]:
    import torch

    found = None
    if device == "cpu":
        found = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    elif problem is None:
        module = getattr(torch, device)
        found = f"{module.device_count()} x {module.get_device_name()}"
    return {"device": device, "found": found, "problem": problem, "broken": broken}


def list_backends() -> list[dict[str, Any]]:
    from hwplugin_ops.rope import backend_problems
    from hwplugin_ops.rope.backends import KERNELS
    from hwplugin_ops.rope.choice import forced_backend

    forced = forced_backend()
    usable = {row["device"] for row in list_devices() if row["problem"] is None}
    runs_on = {kernel.backend: kernel.limits.devices for kernel in KERNELS}
    rows = []
    for backend, problem in backend_problems().items():
        if not problem and (needed := runs_on[backend]) and not usable.intersection(needed):
            problem = f"needs a usable {' or '.join(needed)} device"
        if problem and backend == forced:
            raise ProbeFailed(f"HWPLUGIN_BACKEND forces the {backend} back end, which {problem}")
        rows.append({"backend": backend, "problem": problem, "forced": backend == forced})
    return rows


def platform() -> dict[str, Any]:
    import vllm.platforms

    choice = devices.choose_platform()
    current_platform = vllm.platforms.current_platform
    if not current_platform.device_type:
        raise ProbeFailed(f"vLLM has no platform on this machine: {choice.reason}")
    resolved = type(current_platform)
    if choice.owner == "hwplugin" and not resolved.__module__.startswith("vllm_hwplugin."):
        raise ProbeFailed(f"vLLM chose {resolved.__name__}; does VLLM_PLUGINS leave hwplugin out?")
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    return asdict(choice)


def rope_layers(engine_args: dict[str, Any]) -> list[dict[str, Any]]:
    """Build the model without weights, and let `rope.attach` decide as it does in a worker."""
    import torch
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    from vllm_hwplugin import rope

    if not devices.choose_platform().overrides_rope:
        return []
    config = _engine_config(engine_args)
    device = config.device_config.device
    config.device_config.device = config.load_config.device = torch.device("meta")
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as folder:
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel()
        with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
            model = initialize_model(config)
        return [asdict(report) for report in rope.attach(model, config, device)]


def _engine_config(engine_args: dict[str, Any]) -> Any:
    from pydantic import ValidationError
    from vllm.engine.arg_utils import EngineArgs

    from vllm_hwplugin.formats import hf, json_file

    model = engine_args["model"]
    if not model.lower().endswith(".gguf"):  # These name the cause better than vLLM does.
        path = hf.find_config(model)
        json_file.read_json(path)
        if json.detect_encoding(json_file.read_head(path, 4)) != "utf-8":
            raise BadInput(f"vLLM cannot read {path}: save it as UTF-8 without a byte-order mark")
    logging.getLogger("vllm.transformers_utils.repo_utils").disabled = True  # It logs each retry.
    try:
        return EngineArgs(**engine_args, skip_tokenizer_init=True).create_engine_config()
    except ValidationError as error:
        cause = " ".join(error.errors()[0]["msg"].split())
    except (ValueError, OSError, RuntimeError) as error:
        cause = one_line(error)
    raise BadInput(f"vLLM cannot serve {model}: {cause.removeprefix('Value error, ')}")
