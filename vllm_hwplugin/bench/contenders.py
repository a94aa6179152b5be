"""Our interfaces, the peers that run in this process, and the limits that memory sets."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_hwplugin.bench.workload import Workload, rotated_width, takes_positions
from vllm_hwplugin.parity import layers
from vllm_hwplugin.parity.cases import Case

OURS, OURS_COMPILED, DIRECT = "ours", "ours compiled", "hwplugin_ops"
STOCK, STOCK_COMPILED, GAUDI, CPP = "stock", "stock compiled", "Gaudi algorithm", "vLLM C++"
PASS, PASS_ON_VIEWS, COPY = "pass", "pass on views", "copy"
OUR_NAMES = (OURS, OURS_COMPILED, DIRECT)
NAMES = (*OUR_NAMES, CPP, STOCK, STOCK_COMPILED, GAUDI, PASS, PASS_ON_VIEWS, COPY)
# Beyond this the peers written in torch take seconds for a call.
MOST_TOKENS_FOR_TORCH = 8192

Call = Callable[[], Any]


class Contenders:
    """Builds a case's layers once, for all token counts."""

    def __init__(self, case: Case, dtype: torch.dtype, device: str, compiled: bool) -> None:
        self.case = case
        self.layer: Any = layers.our_forward(case, dtype, device)
        ours, stock = self.layer, layers.stock_forward(case, dtype, device)
        if case.variant == "apply-rotary":
            ours, stock = _for_query_and_key(ours), _for_query_and_key(stock)
        self._ours, self._stock = {OURS: ours}, {STOCK: stock}
        if compiled:
            torch.compiler.reset()
            self._ours[OURS_COMPILED], self._stock[STOCK_COMPILED] = map(_compile, (ours, stock))

    @property
    def plain_table(self) -> Tensor | None:
        """The table, if a kernel that knows only vLLM's plain call can compute this case."""
        if not takes_positions(self.case) or self.layer.rope.spec.axes or self.layer.trailing:
            return None
        return self.layer.cos_sin_cache

    def rotations(self, workload: Workload) -> dict[str, Call]:
        arguments, tokens = workload.arguments(), len(workload.query)
        with_torch = tokens <= MOST_TOKENS_FOR_TORCH
        forwards = self._ours | (self._stock if with_torch else {})
        calls: dict[str, Call] = {name: partial(f, *arguments) for name, f in forwards.items()}
        if takes_positions(self.case):
            positions, query, key = arguments
            table = self.layer.cos_sin_cache
            calls[DIRECT] = partial(self.layer.rope.apply_, positions, table, query, key)
        if with_torch and self.plain_table is not None:
            calls[GAUDI] = partial(_gaudi_algorithm, self.plain_table, workload)
        return calls


def limits(workload: Workload) -> dict[str, Call]:
    """The least that touching these bytes costs: packed, where they lie, and into new tensors."""
    case, query, key = workload.case, workload.query, workload.key
    packed = query.new_zeros(workload.rotated_bytes // 4, dtype=torch.int32)
    calls: dict[str, Call] = {PASS: packed.neg_, COPY: lambda: (query.clone(), key.clone())}
    if query.is_cpu and case.head_size % 2 == 0:
        width = rotated_width(case)
        start = -width if case.variant == "deepseek-v4" else 0
        views = [x.narrow(-1, start, width).view(torch.int32) for x in (query, key)]
        # Flipping sign bits leaves ordinary numbers for the others to rotate.
        calls[PASS_ON_VIEWS] = lambda: [x.bitwise_xor_(-(2**31)) for x in views]
    return calls


def _for_query_and_key(forward: Callable) -> Callable:
    return lambda query, key, cos, sin: (forward(query, cos, sin), forward(key, cos, sin))


def _compile(forward: Callable) -> Callable:
    """From the second token count on, one graph serves them all, as in vLLM."""
    return torch.compile(lambda *arguments: forward(*arguments), fullgraph=True)


def _gaudi_algorithm(table: Tensor, workload: Workload) -> list[Tensor]:
    """The steps of vllm-gaudi's layer in plain torch: gather, widen, rotate, concatenate."""
    neox, width = workload.case.neox, table.shape[1]
    rows = table.index_select(0, workload.positions)[:, None].to(workload.query.dtype)
    cos, sin = (
        torch.cat((half, half), dim=-1) if neox else half.repeat_interleave(2, dim=-1)
        for half in rows.chunk(2, dim=-1)
    )
    results = []
    for x in (workload.query, workload.key):
        rotary, rest = x[..., :width], x[..., width:]
        a, b = rotary.chunk(2, dim=-1) if neox else (rotary[..., ::2], rotary[..., 1::2])
        turned = rotary * cos + torch.stack((-b, a), dim=-2 if neox else -1).flatten(-2) * sin
        results.append(torch.cat((turned, rest), dim=-1) if rest.numel() else turned)
    return results
