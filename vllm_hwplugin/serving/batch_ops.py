"""The host operations with which vLLM's standalone runner lays out a step.

`requests` holds, for each sequence of the step, its row in the runner's per-request tables.
Sequence s has the step's tokens `query_start[s]:query_start[s + 1]`.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor


def _spans(requests: Tensor, query_start: Tensor) -> Iterator[tuple[int, int, int]]:
    starts = query_start.tolist()
    return zip(requests.tolist(), starts, starts[1:], strict=False)


def gather_block_table(
    table: Tensor, step_table: Tensor, requests: Tensor, num_blocks: Tensor, padded_rows: int
) -> None:
    source, target, counts = table.numpy(), step_table.numpy(), num_blocks.numpy()
    for sequence, request in enumerate(requests.tolist()):
        target[sequence, : counts[request]] = source[request, : counts[request]]


def compute_slot_mapping(
    table: Tensor,
    slots: Tensor,
    requests: Tensor,
    query_start: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    no_slot: int,
) -> None:
    target = slots.numpy()
    target.fill(no_slot)
    if enabled:
        request = np.repeat(requests.numpy(), np.diff(query_start.numpy()))
        block, offset = np.divmod(positions.numpy()[: len(request)], block_size)
        target[: len(request)] = (
            table.numpy()[request, block].astype(np.int64) * block_size + offset
        )


def prepare_prefill_inputs(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    requests: Tensor,
    query_start: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed: Tensor,
) -> None:
    """Copy in the prompts' tokens. Only draft models read `next_prefill_tokens`."""
    target, tokens = input_ids.numpy(), all_token_ids.numpy()
    lengths, computed = prefill_len.numpy(), num_computed.numpy()
    for request, start, end in _spans(requests, query_start):
        if computed[request] < lengths[request]:
            target[start:end] = tokens[request, computed[request] :][: end - start]


def prepare_pos_seq_lens(
    requests: Tensor, query_start: Tensor, num_computed: Tensor, positions: Tensor, seq_lens: Tensor
) -> None:
    starts, computed = query_start.numpy(), num_computed.numpy()[requests.numpy()]
    lengths = starts[1:] - starts[:-1]
    seq_lens.numpy()[: len(lengths)] = computed + lengths
    shift = np.repeat(computed - starts[:-1], lengths)
    positions.numpy()[: len(shift)] = np.arange(len(shift)) + shift


def combine_sampled_and_draft_tokens(
    input_ids: Tensor,
    requests: Tensor,
    last_sampled: Tensor,
    query_start: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    *drafts_that_this_runner_never_has: object,
) -> Tensor:
    """Feed each decoding sequence its last sampled token. Returns the tokens that need logits."""
    rows, starts = requests.numpy(), query_start.numpy()
    first_position = seq_lens.numpy() - (starts[1:] - starts[:-1])
    decoding = first_position >= prefill_len.numpy()[rows]
    input_ids.numpy()[starts[:-1][decoding]] = last_sampled.numpy()[rows[decoding], 0]
    return torch.from_numpy(starts[1:].astype(np.int64) - 1)


def post_update(
    requests: Tensor,
    num_computed: Tensor,
    last_sampled: Tensor,
    unused_token_counts: None,
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
) -> None:
    """Append what a step sampled. Request -1 is one that has ended since."""
    computed, history, lengths = num_computed.numpy(), all_token_ids.numpy(), total_len.numpy()
    ran = [0] * len(requests) if query_start is None else np.diff(query_start.numpy())
    columns = requests.tolist(), sampled.tolist(), num_sampled.tolist(), num_rejected.tolist(), ran
    for request, tokens, count, rejected, step_tokens in zip(*columns, strict=True):
        if request < 0:
            continue
        computed[request] += step_tokens - rejected
        if count:
            last_sampled.numpy()[request] = tokens[count - 1]
            room = history[request, lengths[request] :][:count]  # short at the length limit
            room[:] = tokens[: len(room)]
            lengths[request] += count


def prepare_mrope_positions(
    positions: Tensor,
    prefill_positions: Tensor,
    delta: Tensor,
    requests: Tensor,
    query_start: Tensor,
    prefill_len: Tensor,
    num_computed: Tensor,
) -> None:
    """A prompt's positions were worked out beforehand; later ones run on from its `delta`."""
    target, axes = positions.numpy(), len(positions)
    prompts = prefill_positions.numpy().reshape(len(delta), axes, -1)
    for request, start, end in _spans(requests, query_start):
        index = num_computed.numpy()[request] + np.arange(end - start)
        in_prompt = index < prefill_len.numpy()[request]
        later = index + delta.numpy()[request]
        target[:, start:end] = np.where(in_prompt, prompts[request][:, index], later)


def get_prompt_logprobs_token_ids(
    tokens: int, query_start: Tensor, requests: Tensor, num_computed: Tensor, all_token_ids: Tensor
) -> Tensor:
    """The token that follows each of the step's tokens."""
    following = torch.zeros(tokens, dtype=torch.int64)
    for request, start, end in _spans(requests, query_start):
        known = all_token_ids[request, int(num_computed[request]) + 1 :][: end - start]
        following[start : start + len(known)] = known
    return following


HOST_OPS = (
    gather_block_table,
    compute_slot_mapping,
    prepare_prefill_inputs,
    prepare_pos_seq_lens,
    combine_sampled_and_draft_tokens,
    post_update,
    prepare_mrope_positions,
    get_prompt_logprobs_token_ids,
)
