"""The two ways to rotate: by positions and a table, or by cos and sin that the caller has."""

import torch
from torch import Tensor

from hwplugin_ops.rope import rows
from hwplugin_ops.rope.call import Form, Rotated, check_table, has_axes
from hwplugin_ops.rope.choice import Choice, choose, forced_backend
from hwplugin_ops.rope.dispatch import dispatcher_for
from hwplugin_ops.rope.kernel import Request
from hwplugin_ops.rope.spec import RopeSpec


class Rope:
    """The rotation of one layer. Build it once, outside compiled code.

    Query and key are `[..., heads * head_size]` or `[..., heads, head_size]` with any strides, and
    come back in their own shape and dtype. The key may be None. Positions are int32 or int64, one
    for each token in any shape; with `spec.axes` they may also be `[3, ...]`.
    """

    def __init__(self, spec: RopeSpec, backend: str | None = None) -> None:
        self.spec = spec
        self.forced = forced = forced_backend(backend)
        self._apply = dispatcher_for(spec, Form(), forced)
        self._apply_ = dispatcher_for(spec, Form(in_place=True), forced)
        self._apply_rows = dispatcher_for(spec, Form(rows_given=True), forced)
        self._apply_rows_ = dispatcher_for(spec, Form(rows_given=True, in_place=True), forced)

    def apply(self, positions: Tensor, table: Tensor, query: Tensor, key: Tensor | None) -> Rotated:
        """Return the rotated query and key as new tensors."""
        return self._apply.run(positions, table, query, key)

    def apply_(
        self, positions: Tensor, table: Tensor, query: Tensor, key: Tensor | None
    ) -> Rotated:
        """Rotate query and key in place, and return them."""
        return self._apply_.run(positions, table, query, key)

    def gather(self, positions: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        """cos and sin for `apply_rows`, each `[tokens, 1, rotary_dim]`, for layers to share.

        With `spec.axes`, positions shaped `[3, ...]` are always read as three axes.
        """
        check_table(self.spec, positions, table)
        cos, sin = rows.gather(self.spec, positions, table, has_axes(self.spec, positions))
        return rows.widen(self.spec, cos), rows.widen(self.spec, sin)

    def apply_rows(self, cos: Tensor, sin: Tensor, query: Tensor, key: Tensor | None) -> Rotated:
        """Like `apply`, with a row of cos and sin for each token, at half or full rotary width.

        For `[batch, seq, heads, head_size]`, the rows of one sequence serve the whole batch.
        """
        return self._apply_rows.run(cos, sin, query, key)

    def apply_rows_(self, cos: Tensor, sin: Tensor, query: Tensor, key: Tensor | None) -> Rotated:
        """Like `apply_rows`, in place."""
        return self._apply_rows_.run(cos, sin, query, key)

    def choice(
        self,
        device: torch.device | str,
        dtype: torch.dtype,
        table_dtype: torch.dtype | None = None,
        rows_given: bool = False,
    ) -> Choice:
        """Which back end such a call gets, and why not the preferred ones. Needs no tensors."""
        device_type = device.type if isinstance(device, torch.device) else device.partition(":")[0]
        request = Request(self.spec, device_type, dtype, table_dtype or dtype, rows_given)
        return choose(request, self.forced)


class RowsRope:
    """Rotation by given cos and sin, for callers that learn their sizes only from the tensors.

    The head size is the query's last dimension. `widened` rows have an entry for each rotary
    channel, as in Transformers; other rows have one for each pair. `heads_first` reads query and
    key as `[batch, heads, seq, head_size]` instead of `[batch, seq, heads, head_size]`.
    """

    def __init__(
        self,
        *,
        is_neox_style: bool = True,
        widened: bool = False,
        heads_first: bool = False,
        trailing: bool = False,
        backend: str | None = None,
    ) -> None:
        spec = RopeSpec(2, 2, is_neox_style, trailing)
        forced, row_width = forced_backend(backend), 1 if widened else 2
        self._apply = dispatcher_for(spec, Form(True, heads_first), forced, row_width)
        self._apply_ = dispatcher_for(
            spec, Form(True, heads_first, in_place=True), forced, row_width
        )

    def apply(self, cos: Tensor, sin: Tensor, query: Tensor, key: Tensor | None) -> Rotated:
        """Return the rotated query and key as new tensors."""
        return self._apply.run(cos, sin, query, key)

    def apply_(self, cos: Tensor, sin: Tensor, query: Tensor, key: Tensor | None) -> Rotated:
        """Rotate query and key in place, and return them."""
        return self._apply_.run(cos, sin, query, key)
