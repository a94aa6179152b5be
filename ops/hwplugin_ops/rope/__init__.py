"""Rotary position embeddings. A variant chooses rows and channels; a back end rotates."""

from hwplugin_ops.rope.api import Rope, RowsRope
from hwplugin_ops.rope.backends import BACKENDS
from hwplugin_ops.rope.choice import BackendError, Choice, backend_problems
from hwplugin_ops.rope.dispatch import call_counts
from hwplugin_ops.rope.selfcheck import forget_self_checks, self_check
from hwplugin_ops.rope.spec import RopeSpec, interleaved_axes, sectioned_axes, spatial_first_axes

__all__ = [
    "BACKENDS",
    "BackendError",
    "Choice",
    "Rope",
    "RopeSpec",
    "RowsRope",
    "backend_problems",
    "call_counts",
    "forget_self_checks",
    "interleaved_axes",
    "sectioned_axes",
    "self_check",
    "spatial_first_axes",
]
