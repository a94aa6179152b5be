"""Installed versions and whether they fit, from package metadata alone."""

import platform
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

PACKAGES = (
    *("vllm-hwplugin", "vllm", "torch", "transformers", "numba", "triton"),
    *("habana-torch-plugin", "vllm-gaudi", "torch-npu", "triton-ascend", "vllm-ascend"),
    "vllm-gguf-plugin",
)
# The first is built for the release of the second that has the same number.
_SAME_RELEASE = {"torch-npu": "torch", "vllm-gaudi": "vllm", "vllm-ascend": "vllm"}
# Gaudi software and the torch that it is built for, from vllm-gaudi's release notes.
_GAUDI_TORCH: dict[tuple, tuple] = {(1, 24, 0): (2, 10), (1, 24, 1): (2, 11)}


def installed() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in PACKAGES:
        if distribution := next(iter(metadata.distributions(name=name)), None):
            found[name] = distribution.version
    return found


def fits(versions: dict[str, str]) -> list[dict[str, Any]]:
    """Each rule between two packages. `fits` is None where the rule is not known."""
    return [
        {"rule": f"{name} needs {needed} {wanted}", "found": versions.get(needed), "fits": holds}
        for name, needed, wanted, holds in (*_declared(versions), *_built_for(versions))
    ]


def _declared(versions: dict[str, str]) -> Iterator[tuple[str, str, str, bool]]:
    for name in filter(versions.__contains__, PACKAGES):
        for requirement in map(Requirement, metadata.requires(name) or ()):
            needed, wanted = canonicalize_name(requirement.name), requirement.specifier
            applies = not requirement.marker or requirement.marker.evaluate({"extra": ""})
            if needed in PACKAGES and wanted and applies:
                # A vendor's build of a release has a suffix, such as 2.11.0a0+git1f2e.
                holds = needed in versions and any(
                    wanted.contains(version, prereleases=True)
                    for version in (versions[needed], Version(versions[needed]).base_version)
                )
                yield name, needed, str(wanted), holds


def _built_for(versions: dict[str, str]) -> Iterator[tuple[str, str, str, bool | None]]:
    def release(name: str) -> tuple[int, ...]:
        return Version(versions.get(name, "0")).release

    rules: list[tuple[str, str, tuple[int, ...] | None]] = [
        # A build from a branch has a number that says nothing.
        (name, needed, None if Version(versions[name]).is_devrelease else release(name)[:2])
        for name, needed in _SAME_RELEASE.items()
        if name in versions
    ]
    if (gaudi := "habana-torch-plugin") in versions:
        rules.append((gaudi, "torch", _GAUDI_TORCH.get(release(gaudi)[:3])))
    for name, needed, wanted in rules:
        if wanted is None:
            yield name, needed, "of a release that is not known", None
        else:
            yield name, needed, ".".join(map(str, wanted)), release(needed)[:2] == wanted
