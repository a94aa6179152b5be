"""The serving race on the CPU: our platform against vLLM's C++ CPU build and llama.cpp.

A race starts its contenders, and then lets them take turns at each case, so that a busy neighbour
slows them alike. Peers are optional.
"""

import argparse
import json
import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from serving_contenders import CORES, Engine, LlamaCpp
from serving_models import LARGE_OPTIONS, kind_of, write_large_gguf

from hwplugin_ops.native.tile import MULTIPLIES_BFLOAT16

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RACES = ("small", "large", "features")
SPEEDS = ["prefill", "decode", "batch", "prefill_4000", "decode_4000"]
NGRAM = {"method": "ngram", "num_speculative_tokens": 7}
NOT_TIMED = {"weights_mb", "kv_tokens", "perplexity"}
SECONDS_PER_CASE, MOST_ROUNDS = 6, 5  # the seconds are for each contender


@dataclass
class Entry:
    """A contender, and the cases that it takes part in."""

    contender: Engine | LlamaCpp
    cases: list[str]
    figures: dict[str, list[Any]] = field(default_factory=dict)


class Race:
    """Each of `RACES` is a method that enters the contenders."""

    def __init__(self, name: str, arguments: argparse.Namespace, running: ExitStack) -> None:
        self.name, self.arguments, self.running = name, arguments, running
        self.folder = Path(running.enter_context(tempfile.TemporaryDirectory(dir=arguments.out)))
        self.entries: dict[str, Entry] = {}
        getattr(self, name)()
        for contender, entry in self.entries.items():
            if isinstance(entry.contender, Engine):
                answer = entry.contender.measure("answer")  # waits until it is ready
                if name != "large" and "Paris" not in answer:
                    raise SystemExit(f"{contender} does not compute the model: it says {answer!r}")

    def enter(
        self,
        name: str,
        cases: list[str],
        peer: Path | None = None,
        cold: bool = False,
        **options: Any,
    ) -> None:
        """Engines start side by side, except for a cold start, which is timed."""
        log = self.arguments.out / f"{self.name} {name}.log".replace(" ", "-")
        cache = (self.folder / log.stem).resolve() if cold else None
        engine = Engine(log, {"model": MODEL, **options}, peer, cache)
        self.entries[name] = Entry(self.running.enter_context(closing(engine)), cases)
        if cold:
            self.entries[name].figures["cold_start_s"] = [engine.seconds_to_ready()]

    def enter_gguf(self, file: Path) -> None:
        kind, cases = kind_of(file), ["prefill", "decode"]
        self.enter(f"ours {kind}", ["weights_mb", *cases], model=str(file))
        self.entries[f"ours {kind}"].figures["file_mb"] = [file.stat().st_size / 1e6]
        if llama_bench := self.arguments.llama_bench:
            self.entries[f"llama.cpp {kind}"] = Entry(LlamaCpp(llama_bench, file), cases)

    def small(self) -> None:
        self.enter("ours bf16", SPEEDS, cold=True)
        if peer := self.arguments.vllm_cpu:
            self.enter("C++ bf16", SPEEDS, peer, cold=True)
            if not MULTIPLIES_BFLOAT16:  # then this is the peer's faster way through a prompt
                self.enter("C++ fp32", SPEEDS, peer, dtype="float32")
        for file in self.arguments.gguf:
            self.enter_gguf(file)

    def large(self) -> None:
        self.enter("ours bf16", SPEEDS, **LARGE_OPTIONS)
        if peer := self.arguments.vllm_cpu:
            self.enter("C++ bf16", SPEEDS, peer, **LARGE_OPTIONS)
        for file in self.arguments.gguf:
            large = self.folder / f"random-1b-{kind_of(file)}.gguf"
            write_large_gguf(file, large)
            self.enter_gguf(large)

    def features(self) -> None:
        cache, texts = ["kv_tokens", "perplexity"], ["repeating_text", "free_text"]
        memory: dict[str, Any] = {"kv_cache_memory_bytes": 1 << 28}
        self.enter("plain", [*cache, *texts], **memory)
        self.enter("int8 cache", cache, kv_cache_dtype="int8_per_token_head", **memory)
        self.enter("n-gram", texts, speculative_config=NGRAM)


def take_turns(entries: dict[str, Entry]) -> dict[str, dict[str, list[Any]]]:
    """Every figure of each contender, by case. A slow case gets fewer rounds."""
    for case in dict.fromkeys(case for entry in entries.values() for case in entry.cases):
        taking_part = [entry for entry in entries.values() if case in entry.cases]
        deadline = time.monotonic() + SECONDS_PER_CASE * len(taking_part)
        for _ in range(1 if case in NOT_TIMED else MOST_ROUNDS):
            for entry in taking_part:
                entry.figures.setdefault(case, []).append(entry.contender.measure(case))
            if time.monotonic() > deadline:
                break
    return {name: entry.figures for name, entry in entries.items()}


def report(race: str, results: dict[str, dict[str, list[Any]]], out: Path) -> None:
    (out / f"serving-{race}.json").write_text(json.dumps(results, indent=1))
    title = f"{race}: median (least to most); tokens/s unless named; {len(CORES)} cores"
    table = Table("", *results, title=title)
    for case in dict.fromkeys(case for figures in results.values() for case in figures):
        table.add_row(case, *(_cell(figures.get(case, [])) for figures in results.values()))
    Console().print(table)


def _cell(values: list[float]) -> str:
    if len(values) < 2:
        return "".join(f"{value:.5g}" for value in values)
    return f"{statistics.median(values):.4g} ({min(values):.4g} to {max(values):.4g})"


def parse(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--races", nargs="+", choices=RACES, default=RACES)
    parser.add_argument("--vllm-cpu", type=Path, help="virtual environment of the C++ CPU build")
    parser.add_argument("--llama-bench", type=Path, help="llama.cpp's llama-bench program")
    parser.add_argument(
        "--gguf", type=Path, nargs="+", default=[], help=f"Q4_0 or Q8_0 files of {MODEL}"
    )
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="for JSON and logs")
    arguments = parser.parse_args(words)
    for path in filter(None, [arguments.vllm_cpu, arguments.llama_bench, *arguments.gguf]):
        if not path.exists():
            parser.error(f"{path} does not exist")
    arguments.out.mkdir(parents=True, exist_ok=True)
    return arguments


def main() -> None:
    arguments = parse()
    for race in arguments.races:
        with ExitStack() as running:
            report(race, take_turns(Race(race, arguments, running).entries), arguments.out)


if __name__ == "__main__":
    main()
