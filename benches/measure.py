"""Workloads, timing and tables, shared by the parts of the benchmark."""

import re
import subprocess
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from engines import Engines, Generate, tokenizer

# Model-written, of up to 16 Tokens each.
PROMPTS = (Path(__file__).parent / "prompts.txt").read_text().splitlines()
TOKENS = 64

# Long enough for the last engine's threads to stop spinning.
SETTLE_SECONDS = 0.25


@dataclass(frozen=True)
class Sample:
    seconds: float
    ids: list[list[int]]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.ids))


def speed(samples: Iterable[Sample]) -> float:
    """Generated Tokens a second over all the samples."""
    kept = list(samples)
    return sum(sample.tokens for sample in kept) / sum(sample.seconds for sample in kept)


@contextmanager
def started(engines: Engines) -> Iterator[dict[str, Generate]]:
    """All the engines, loaded and warm."""
    with ExitStack() as stack:
        running = {name: stack.enter_context(engine) for name, engine in engines.items()}
        for generate in running.values():
            generate(["A short text to warm up with"], 32)
        yield running


def take_turns(
    engines: Engines, batches: Sequence[list[str]], tokens: int
) -> dict[str, list[Sample]]:
    """Gives each batch to every engine in turn, so that a noisy minute hits them all alike."""
    samples: dict[str, list[Sample]] = {name: [] for name in engines}
    with started(engines) as running:
        for batch in batches:
            for name, generate in running.items():
                time.sleep(SETTLE_SECONDS)
                start = time.perf_counter()
                ids = generate(batch, tokens)
                samples[name].append(Sample(time.perf_counter() - start, ids))
    return samples


class Ceilings(NamedTuple):
    """This machine's GB/s from memory, and its G operations a second in FP32 and on bytes."""

    bandwidth: float
    flops: float
    integer_ops: float


def ceilings() -> Ceilings:
    said = subprocess.check_output(["cargo", "bench", "--quiet", "--bench", "bandwidth"])
    return Ceilings(*map(float, said.split()))


def peak_mib(command: list[str]) -> float:
    """The most that `command` has resident. What `wait4` reports would include this process's."""
    peak, quiet = 0, subprocess.DEVNULL
    with subprocess.Popen(command, stdout=quiet, stderr=quiet) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
            time.sleep(0.02)
    if process.returncode != 0:
        raise RuntimeError(f"failed: {' '.join(command)}")
    return peak / 1024


def long_prompt(variant: int, tokens: int) -> str:
    """A Prompt of exactly `tokens` Tokens. Variants differ from their first Token on."""
    text = " ".join([str(variant), *PROMPTS * 10])
    prompt: str = tokenizer().decode(tokenizer().encode(text).ids[:tokens])
    assert len(tokenizer().encode(prompt).ids) == tokens
    return prompt


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print()
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def compare(unit: str, figures: Mapping[str, float]) -> None:
    """A table of figures, with the first one as a multiple of each."""
    first = next(iter(figures.values()))
    rows = [[name, f"{value:,.1f}", f"{first / value:.2f}"] for name, value in figures.items()]
    table(["Engine", unit, "Ours ÷ this"], rows)


def target(
    what: str, value: float, *, least: float | None = None, most: float | None = None
) -> None:
    met = (least is None or value >= least) and (most is None or value <= most)
    bound = f"at least {least:g}" if least is not None else f"at most {most:g}"
    print(f"- {'met' if met else 'MISSED'}: {what}: {value:.2f} (target: {bound})", flush=True)
