"""One vLLM engine in the serving race. It runs in a peer's environment too.

`serving_contenders.py` starts it with the options of `LLM` and a pipe. It reads the name of a case
from each line of its input, and writes the case's figure to the pipe.
"""

import json
import math
import random
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from vllm import LLM, SamplingParams

TEXT = (Path(__file__).parents[1] / "LICENSE").read_text()
DECODED = 64
FREE_TEXT = [
    "Tell a story about a lighthouse keeper.",
    "Why is the sky blue? Explain it in detail.",
]


class Cases:
    """Each public method is a case. Rates are in tokens per second."""

    def __init__(self, llm: LLM) -> None:
        self._llm, self._random = llm, random.Random(0)
        self._long_prompt: list[int] = []

    def _prompt(self, length: int) -> list[int]:
        """Random, so that the prefix cache has not seen it."""
        return self._random.choices(range(100, 30000), k=length)

    def _generate(self, prompts: list[list[int]], tokens: int, **options: Any) -> list[Any]:
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **options)
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        return self._llm.generate(requests, params, use_tqdm=False)

    def _seconds(self, prompts: list[list[int]], tokens: int) -> float:
        start = time.perf_counter()
        self._generate(prompts, tokens)
        return time.perf_counter() - start

    def _decode_after(self, prompt: list[int], tokens: int = DECODED) -> float:
        """The time of the first token, which includes the prompt's, is taken out."""
        self._seconds([prompt], 6)  # fills the prefix cache
        return tokens / (self._seconds([prompt], 1 + tokens) - self._seconds([prompt], 1))

    def _chat(self, request: str) -> list[int]:
        tokenizer, messages = self._llm.get_tokenizer(), [{"role": "user", "content": request}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return tokenizer.encode(text)

    def first_token(self) -> float:
        return self._seconds([self._prompt(16)], 1)

    def answer(self) -> str:
        """Shows that the engine computes the model, before it is timed."""
        return self._generate([self._chat("What is the capital of France?")], 7)[0].outputs[0].text

    def prefill(self) -> float:
        return 512 / self._seconds([self._prompt(512)], 1)

    def decode(self) -> float:
        return self._decode_after(self._prompt(4))

    def batch(self) -> float:
        """Generated tokens of 16 requests with 128 in and 64 out, their prompts' time included."""
        return 16 * DECODED / self._seconds([self._prompt(128) for _ in range(16)], DECODED)

    def prefill_4000(self) -> float:
        self._long_prompt = self._prompt(4000)
        return 4000 / self._seconds([self._long_prompt], 1)

    def decode_4000(self) -> float:
        self._long_prompt = self._long_prompt or self._prompt(4000)
        return self._decode_after(self._long_prompt)

    def repeating_text(self) -> float:
        passage = " ".join(TEXT.split()[200:330])
        request = f"Repeat this text exactly, but write Author in place of Licensor.\n\n{passage}"
        return self._decode_after(self._chat(request), 128)

    def free_text(self) -> float:
        return statistics.harmonic_mean([self._decode_after(self._chat(r), 128) for r in FREE_TEXT])

    def perplexity(self) -> float:
        ids = self._llm.get_tokenizer().encode(TEXT)[:1024]
        scores = self._generate([ids], 1, prompt_logprobs=0)[0].prompt_logprobs
        logprobs = [score[token].logprob for score, token in zip(scores[1:], ids[1:], strict=True)]
        return math.exp(-statistics.fmean(logprobs))

    def kv_tokens(self) -> int:
        cache = self._llm.llm_engine.vllm_config.cache_config
        return cache.num_gpu_blocks * cache.block_size

    def weights_mb(self) -> float:
        return sum(self._llm.apply_model(weight_bytes)) / 1e6


def weight_bytes(model: Any) -> int:
    packed = [vars(layer)["packed"].data for layer in model.modules() if "packed" in vars(layer)]
    return sum({x.data_ptr(): x.nbytes for x in [*packed, *model.parameters()]}.values())


def main() -> None:
    cases = Cases(LLM(**json.loads(sys.argv[1])))
    with open(int(sys.argv[2]), "w") as figures:
        for name in sys.stdin:
            print(json.dumps(getattr(cases, name.strip())()), file=figures, flush=True)


if __name__ == "__main__":
    main()
