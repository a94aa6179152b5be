"""Perplexity of a GGUF file on a text, scored as `llama-perplexity -c 512` scores it.

python benchmarks/gguf_perplexity.py model.gguf LICENSE
"""

import math
import statistics
from pathlib import Path

import typer

CHUNK = 512


def main(file: Path, text: Path) -> None:
    from vllm import LLM, SamplingParams

    llm = LLM(str(file), max_model_len=CHUNK + 1, enforce_eager=True)
    tokenizer = llm.get_tokenizer()
    tokens = tokenizer.encode(text.read_text("utf-8").removesuffix("\n"))
    start = tokenizer.encode("")  # BOS, if the model wants it; it replaces a chunk's first token
    ends = range(CHUNK, len(tokens) + 1, CHUNK)
    chunks = [start + tokens[end - CHUNK + len(start) : end] for end in ends]
    prompts = [{"prompt_token_ids": chunk} for chunk in chunks]
    outputs = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    # Only the second half of a chunk counts, so that each token has some context.
    scores = [
        output.prompt_logprobs[index][chunk[index]].logprob
        for output, chunk in zip(outputs, chunks, strict=True)
        for index in range(CHUNK // 2 + 1, CHUNK)
    ]
    print(f"perplexity {math.exp(-statistics.fmean(scores)):.4f} over {len(chunks)} chunks")


if __name__ == "__main__":
    typer.run(main)
