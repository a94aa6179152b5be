"""Send a mix of good, cancelled and over-long requests to a server on this machine.

    python -m benchmarks.load PORT SERVER_PID

A good request must give what it gives alone, so serve in float32: in 16 bits, the batch sways
the last bit. `--num-gpu-blocks-override` makes the KV cache small enough to force preemption.
"""

import argparse
import asyncio
import random
import re
from dataclasses import dataclass, field

import httpx
import psutil

REQUESTS = 500
CONCURRENCY = 32
DISTINCT = 40


@dataclass
class Report:
    answered: int = 0
    refused: int = 0
    cancelled: int = 0
    preemptions: int = 0
    memory_growth: float = 0.0  # over the second half of the requests, as a fraction
    faults: list[str] = field(default_factory=list)


def _good_requests(generator: random.Random, limit: int) -> list[dict]:
    kinds = [
        {"temperature": 0},
        {"temperature": 0, "logprobs": 2, "repetition_penalty": 1.3},
        {"temperature": 0.8, "top_p": 0.9, "seed": 1},
    ]
    return [
        {
            "prompt": generator.choices(range(3, 500), k=generator.randint(1, limit // 2)),
            "max_tokens": generator.randint(1, limit // 4),
            "ignore_eos": True,
            "return_token_ids": True,
            **generator.choice(kinds),
        }
        for _ in range(DISTINCT)
    ]


class Load:
    def __init__(self, client: httpx.AsyncClient, limit: int) -> None:
        self.client, self.limit, self.report = client, limit, Report()
        self.slots = asyncio.Semaphore(CONCURRENCY)

    async def tokens(self, request: dict) -> list[int] | str:
        reply = await self.client.post("/v1/completions", json=request)
        return reply.json()["choices"][0]["token_ids"] if reply.is_success else reply.text

    async def send(self, kind: str, request: dict, expected: list[int] | str) -> None:
        async with self.slots:
            if kind == "good":
                tokens = await self.tokens(request)
                self.report.answered += 1
                if tokens != expected or isinstance(tokens, str):
                    self.report.faults.append(f"got {tokens}, but alone {expected}")
            elif kind == "cancelled":
                body = {**request, "stream": True, "max_tokens": self.limit // 2}
                async with self.client.stream("POST", "/v1/completions", json=body) as reply:
                    await anext(reply.aiter_lines())
                self.report.cancelled += 1
            else:
                body = {**request, "prompt": [5] * (self.limit + 1)}
                reply = await self.client.post("/v1/completions", json=body)
                self.report.refused += 1
                if reply.status_code != 400 or str(self.limit) not in reply.text:
                    self.report.faults.append(f"over-long prompt: {reply.status_code} {reply.text}")

    async def metric(self, name: str) -> float:
        text = (await self.client.get("/metrics")).text
        return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", text, re.MULTILINE)))


def _memory(pid: int) -> int:
    server = psutil.Process(pid)
    return sum(process.memory_info().rss for process in [server, *server.children(recursive=True)])


async def _run(url: str, pid: int) -> Report:
    generator = random.Random(0)
    async with httpx.AsyncClient(base_url=url, timeout=300) as client:
        limit = (await client.get("/v1/models")).json()["data"][0]["max_model_len"]
        load = Load(client, limit)
        alone = [(one, await load.tokens(one)) for one in _good_requests(generator, limit)]
        memory = []
        for _ in range(2):
            kinds = generator.choices(["good", "cancelled", "long"], [8, 1, 1], k=REQUESTS // 2)
            await asyncio.gather(*(load.send(kind, *generator.choice(alone)) for kind in kinds))
            memory.append(_memory(pid))
        load.report.memory_growth = memory[1] / memory[0] - 1
        load.report.preemptions = int(await load.metric("num_preemptions_total"))
        return load.report


def run(url: str, pid: int) -> Report:
    return asyncio.run(_run(url, pid))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("server_pid", type=int)
    arguments = parser.parse_args()
    report = run(f"http://127.0.0.1:{arguments.port}", arguments.server_pid)
    print(report)
    raise SystemExit(bool(report.faults))
