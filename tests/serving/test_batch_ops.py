"""Each host op against its meaning, on one step that is worked out by hand.

Request 2 is decoding at position 5. Request 0 is at positions 3 to 5 of a prompt of 7.
"""

import torch

from vllm_hwplugin.serving import batch_ops


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


REQUESTS = torch.tensor([2, 0])
QUERY_START = ints([0, 1, 4])
COMPUTED = ints([3, 99, 5])
PREFILL_LEN = ints([7, 99, 4])
TOKENS = ints([range(100, 108), range(8), [200, 201, 202, 203, 204, 205, 0, 0]])
TABLE = ints([[7, 3, 99], [1, 1, 1], [4, 9, 99]])
POSITIONS = torch.tensor([5, 3, 4, 5])


def test_gather_block_table_takes_only_allocated_blocks():
    step_table = torch.zeros_like(TABLE)
    batch_ops.gather_block_table(TABLE, step_table, REQUESTS, ints([2, 3, 2]), 2)
    assert step_table.tolist() == [[4, 9, 0], [7, 3, 0], [0, 0, 0]]


def test_compute_slot_mapping():
    slots = torch.zeros(5, dtype=torch.int64)
    batch_ops.compute_slot_mapping(TABLE, slots, REQUESTS, QUERY_START, POSITIONS, 4, True, -1)
    assert slots.tolist() == [9 * 4 + 1, 7 * 4 + 3, 3 * 4, 3 * 4 + 1, -1]
    batch_ops.compute_slot_mapping(TABLE, slots, REQUESTS, QUERY_START, POSITIONS, 4, False, -1)
    assert slots.tolist() == [-1] * 5


def test_prepare_prefill_inputs_leaves_decodes_alone():
    ids = ints([-1] * 4)
    batch_ops.prepare_prefill_inputs(
        ids, None, REQUESTS, QUERY_START, TOKENS, PREFILL_LEN, COMPUTED
    )
    assert ids.tolist() == [-1, 103, 104, 105]


def test_prepare_pos_seq_lens():
    positions, seq_lens = torch.zeros(4, dtype=torch.int64), ints([0, 0])
    batch_ops.prepare_pos_seq_lens(REQUESTS, QUERY_START, COMPUTED, positions, seq_lens)
    assert (positions.tolist(), seq_lens.tolist()) == ([5, 3, 4, 5], [6, 6])


def test_combine_feeds_decodes_their_last_sample():
    ids, last_sampled = ints([-1, 103, 104, 105]), torch.tensor([[1], [2], [205]])
    with_logits = batch_ops.combine_sampled_and_draft_tokens(
        ids, REQUESTS, last_sampled, QUERY_START, ints([6, 6]), PREFILL_LEN
    )
    assert (ids.tolist(), with_logits.tolist()) == ([205, 103, 104, 105], [0, 3])


def update(requests, sampled, counts, rejected, query_start):
    computed, tokens, total = COMPUTED.clone(), TOKENS.clone(), ints([7, 8, 6])
    last = torch.zeros(3, 1, dtype=torch.int64)
    step = torch.tensor(sampled), ints(counts), ints(rejected), query_start
    batch_ops.post_update(torch.tensor(requests), computed, last, None, *step, tokens, total)
    assert tokens[:2].equal(TOKENS[:2])
    return computed.tolist(), last.flatten().tolist(), tokens[2, 6:].tolist(), total.tolist()


def test_post_update_ignores_the_sample_of_an_unfinished_prompt():
    result = update([2, 0], [[50], [60]], [1, 0], [0, 0], QUERY_START)
    assert result == ([6, 99, 6], [0, 0, 50], [50, 0], [7, 8, 7])


def test_post_update_rolls_back_rejected_drafts_and_stops_at_the_length_limit():
    result = update([2], [[50, 51, 52, 53]], [3], [1], ints([0, 4]))
    assert result == ([3, 99, 8], [0, 0, 52], [50, 51], [7, 8, 9])


def test_post_update_on_an_earlier_pipeline_stage():
    result = update([2, -1], [[50], [60]], [1, 1], [0, 0], None)
    assert result == ([3, 99, 5], [0, 0, 50], [50, 0], [7, 8, 7])


def test_prepare_mrope_positions():
    positions = torch.zeros(3, 4, dtype=torch.int64)
    of_prompts = ints(range(9 * 8)).view(9, 8)
    batch_ops.prepare_mrope_positions(
        positions, of_prompts, ints([0, 0, -2]), REQUESTS, QUERY_START, PREFILL_LEN, COMPUTED
    )
    assert positions.tolist() == [[3, 3, 4, 5], [3, 11, 12, 13], [3, 19, 20, 21]]


def test_prompt_logprobs_score_the_following_token():
    following = batch_ops.get_prompt_logprobs_token_ids(4, QUERY_START, REQUESTS, COMPUTED, TOKENS)
    assert following[1:].tolist() == [104, 105, 106]
