"""Measure this engine beside its peers and print Markdown. Run it through `make bench`."""

import argparse
import inspect
import re
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import adapters
import baseline
import decisions
import embedding
import fairness
import gguf_race
import hybrid
import jobs
import models
import real_size
import schemas
import serving
import settings
import single
import speculation
import structured
import throughput
import tool_loop
from engines import THREADS

PARTS: dict[str, Callable[[], None]] = {
    "real-size": real_size.real_size,
    "speculation": speculation.speculation,
    "gguf": gguf_race.gguf,
    "gguf-long": gguf_race.gguf_long,
    "gguf-start": gguf_race.gguf_start,
    "gguf-quality": gguf_race.gguf_quality,
    "hybrid": hybrid.hybrid,
    "extraction": structured.extraction,
    "schemas": schemas.coverage,
    "tool-loop": tool_loop.tool_loop,
    "embedding": embedding.embedding,
    "larger-encoders": embedding.larger_encoders,
    "long-text": embedding.long_text,
    "decisions": decisions.decisions,
    "adapters": adapters.adapters,
    "jobs": jobs.jobs,
    "job-memory": jobs.job_memory,
    "typed-memory": jobs.typed_memory,
    "fairness": fairness.fairness,
    "one-stream": throughput.one_stream,
    "many-streams": throughput.many_streams,
    "smollm2": throughput.smollm2,
    "prefill": single.prefill,
    "whole-process": single.whole_process,
    "kv-cache": single.kv_cache,
    "http-overhead": single.http_overhead,
    "baseline": baseline.compare_builds,
    "prefix-cache": serving.prefix_cache,
    "endings": serving.endings,
    "bursts": serving.bursts,
    "settings": settings.costly_settings,
    "latency": serving.latency,
    "crowd": serving.crowd,
}


def describe_setup() -> None:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{THREADS} cores of: {cpu[1] if cpu else 'an unnamed CPU'}")
    print("The Model is GPT-2 Small, unless a part says otherwise.")
    peers = [
        f"{name} {version(name)}"
        for name in (
            "openvino-genai",
            "mistralrs",
            "ctranslate2",
            "transformers",
            "torch",
            "onnxruntime",
            "sentence-transformers",
        )
    ]
    package = (models.TOOLS / "llama-server").resolve().parents[2].name.removeprefix("llama-")
    peers.append(f"llama.cpp of llama-cpp-python {package}")
    print(f"Peers: {', '.join(peers)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    chosen = parser.parse_args().parts or list(PARTS)
    if unknown := set(chosen) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    describe_setup()
    for name in chosen:
        print(f"\n## {name}\n\n{inspect.getdoc(PARTS[name])}", flush=True)
        PARTS[name]()


if __name__ == "__main__":
    main()
