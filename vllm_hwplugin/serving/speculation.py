"""N-gram speculation: guess that the text goes on as it did before, and score the guess at once.

Every position is sampled just as it would be without a guess, and the guess only decides how
many of those samples stand. So greedy and seeded output, and the distribution, do not change.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.worker.cpu.input_batch import BatchReqState, InputBatch
from vllm.v1.worker.cpu.sampler import SamplerOutput

from vllm_hwplugin.serving.runner import Runner


def propose(tokens: np.ndarray, shortest: int, longest: int, count: int) -> list[int]:
    """What followed the latest earlier occurrence of the longest ending of `tokens`."""
    ends = np.arange(len(tokens) - 1)
    matched = 0
    while matched < min(longest, len(tokens)):
        longer = ends[ends >= matched]
        longer = longer[tokens[longer - matched] == tokens[-1 - matched]]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    if matched < shortest:
        return []
    # A continuation that reaches the end of the text is a cycle, so it repeats.
    return np.resize(tokens[ends[-1] + 1 :][:count], count).tolist()


class SpeculatingRunner(Runner):
    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        self.structured_outputs_worker.mask_stride = self.logits_per_request
        self.step_requests: list[str] = []
        self.step_drafts: list[list[int]] = []

    def take_draft_token_ids(self) -> DraftTokenIds:
        settings, states = self.vllm_config.speculative_config, self.req_states
        request_ids = [name for name in self.step_requests if name in states.req_id_to_index]
        drafts: list[list[int]] = []
        for request in map(states.req_id_to_index.get, request_ids):
            length = int(states.total_len[request])
            room = min(self.max_model_len, states.max_seq_len[request]) - length - 1
            count = min(settings.num_speculative_tokens, room)
            if count <= 0 or length <= states.prefill_len_np[request]:
                drafts.append([])
                continue
            tokens = states.all_token_ids.numpy()[request, :length]
            lookup = settings.prompt_lookup_min, settings.prompt_lookup_max
            drafts.append(propose(tokens, *lookup, count))
        return DraftTokenIds(request_ids, drafts)

    def prepare_inputs(
        self, scheduler_output: SchedulerOutput, batch_req_state: BatchReqState
    ) -> InputBatch:
        batch = super().prepare_inputs(scheduler_output, batch_req_state)
        scheduled = scheduler_output.scheduled_spec_decode_tokens
        self.step_requests = batch.req_ids
        self.step_drafts = [scheduled.get(name, []) for name in batch.req_ids]
        if not scheduled:
            return batch

        ends = batch.query_start_loc_np[1:]
        for end, draft in zip(ends, self.step_drafts, strict=True):
            # The scheduler pads with -1. It runs as token 0, and no sample ever equals it.
            batch.input_ids.numpy()[end - len(draft) : end] = np.maximum(draft, 0)
        counts = np.array([1 + len(draft) for draft in self.step_drafts])
        batch.cu_num_logits_np[1:] = np.cumsum(counts)
        rank = np.arange(counts.sum()) - np.repeat(batch.cu_num_logits_np[:-1], counts)
        batch.logits_indices = torch.from_numpy(np.repeat(ends - counts, counts) + rank)
        batch.expanded_idx_mapping = torch.from_numpy(np.repeat(batch.idx_mapping_np, counts))
        batch.expanded_local_pos = torch.from_numpy(rank)
        return batch

    def sample(
        self, hidden_states: Tensor, input_batch: InputBatch, grammar_output: GrammarOutput | None
    ) -> tuple[SamplerOutput, Tensor, Tensor]:
        output, num_sampled, num_rejected = super().sample(
            hidden_states, input_batch, grammar_output
        )
        if not any(self.step_drafts):
            return output, num_sampled, num_rejected

        samples, starts = output.sampled_token_ids.numpy()[:, 0], input_batch.cu_num_logits_np
        tokens = np.zeros((input_batch.num_reqs, self.logits_per_request), dtype=np.int64)
        for sequence, draft in enumerate(self.step_drafts):
            own = samples[starts[sequence] : starts[sequence + 1]]
            tokens[sequence, : len(own)] = own
            accepted = int(np.cumprod(own[:-1] == draft).sum())
            num_sampled.numpy()[sequence] += accepted
            num_rejected.numpy()[sequence] -= accepted
        output.sampled_token_ids = torch.from_numpy(tokens)
        if output.num_nans is not None:
            output.num_nans = torch.from_numpy(
                np.add.reduceat(output.num_nans.numpy(), starts[:-1])
            )
        return output, num_sampled, num_rejected
