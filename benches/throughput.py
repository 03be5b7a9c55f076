"""The parts of the benchmark that compare decoding speed with every peer."""

from collections.abc import Mapping
from pathlib import Path

import engines
from engines import CT2, OURS, Engines, fp32_peers, int8_peers
from measure import PROMPTS, TOKENS, Sample, ceilings, compare, speed, table, take_turns
from models import SMOLLM2

INT8 = f"{OURS} --precision int8"
NO_SPECULATION = f"{OURS} --no-speculation"
PLAIN = "One FP32 pass a Token"

# What one FP32 pass reads: GPT-2's 124,439,808 parameters, less the position table.
PASS_BYTES = 4 * (124_439_808 - 1024 * 768)

CHART = Path(__file__).parent.parent / "target/one-stream.svg"


def repetition(sample: Sample) -> float:
    """The share of a continuation's Token pairs that came earlier in it."""
    pairs = list(zip(sample.ids[0], sample.ids[0][1:]))
    return 1 - len(set(pairs)) / len(pairs)


def require_same_tokens(samples: Mapping[str, list[Sample]], names: list[str]) -> None:
    """A speed counts only for the FP32 output. Only the peers go on after an end Token."""
    for name in names:
        for ours, theirs in zip(samples[name], samples[CT2]):
            if any(a != b[: len(a)] for a, b in zip(ours.ids, theirs.ids)):
                raise RuntimeError(f"{name} and {CT2} generated different Tokens")


def chart(speeds: Mapping[str, float]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    names = sorted(speeds, key=lambda name: speeds[name])
    exact = {name: "int8" not in name and "Q8" not in name for name in names}
    figure = Figure(figsize=(8, 0.36 * len(names) + 1), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        names,
        [speeds[name] for name in names],
        color=["#1f6feb" if name.startswith(OURS) else "#8b949e" for name in names],
        hatch=["" if exact[name] else "//" for name in names],
        edgecolor="white",
    )
    axes.bar_label(bars, fmt="%.0f", padding=3)
    axes.set_xlabel("GPT-2 Small, one stream, Tokens a second (hatched: 8-bit, not exact)")
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(CHART, metadata={"Date": None})
    print(f"Chart: {CHART.parent.name}/{CHART.name}\n")


def one_stream() -> None:
    """64 greedy Tokens for each of 16 Prompts, one at a time. The Prompt's own time counts."""
    fp32, int8 = fp32_peers(1, ngrams=True), int8_peers(1, ngrams=True)
    techniques: Engines = {
        # Asking for logprobs makes it use the whole head.
        PLAIN: engines.ours("--no-speculation", logprobs=True),
        "Screened head": engines.ours("--no-speculation"),
        "Screened head, n-gram drafts": engines.ours("--drafts", "ngram"),
        "Screened head, int8 drafts": engines.ours("--drafts", "model"),
    }
    ours: Engines = {OURS: engines.ours(), INT8: engines.ours("--precision", "int8")}
    bandwidth = ceilings()[0]
    samples = take_turns({**ours, **fp32, **int8, **techniques}, [[p] for p in PROMPTS], TOKENS)
    bandwidth = max(bandwidth, ceilings()[0])
    require_same_tokens(samples, [OURS, *techniques])

    by_repetition = sorted(range(len(PROMPTS)), key=lambda at: repetition(samples[OURS][at]))
    quarter = by_repetition[: len(PROMPTS) // 4]
    whole = {name: speed(runs) for name, runs in samples.items()}
    varied = {name: speed(runs[at] for at in quarter) for name, runs in samples.items()}

    def cells(name: str, above: str, below: str) -> list[str]:
        both = (whole, varied)
        return [
            name,
            *(text for s in both for text in (f"{s[name]:.1f}", f"{s[above] / s[below]:.2f}")),
        ]

    quarter_label = "Least repetitive quarter"
    compared = [*ours, *fp32, *int8]
    table(
        ["Engine", "Tokens/s", "Ours ÷ this", quarter_label, "Ours ÷ this"],
        [cells(name, OURS, name) for name in compared],
    )
    table(
        ["Technique", "Tokens/s", "Gain", quarter_label, "Gain"],
        [cells(name, name, PLAIN) for name in [*techniques, OURS]],
    )
    used = whole[PLAIN] * PASS_BYTES / 1e9
    print(f"{PLAIN} reads {used:.1f} GB/s: {used / bandwidth:.0%} of the {bandwidth} measured.\n")
    chart({name: whole[name] for name in compared})


def many_streams() -> None:
    """16 distinct Prompts at once, 64 Tokens each, 3 times. Libraries get them as one batch."""
    fp32, int8 = fp32_peers(len(PROMPTS)), int8_peers(len(PROMPTS))
    ours: Engines = {
        OURS: engines.ours(),
        NO_SPECULATION: engines.ours("--no-speculation"),
        INT8: engines.ours("--precision", "int8"),
    }
    samples = take_turns({**ours, **fp32, **int8}, [PROMPTS] * 3, TOKENS)
    require_same_tokens(samples, [OURS, NO_SPECULATION])
    speeds = {name: speed(runs) for name, runs in samples.items()}
    compare("Tokens/s", speeds)


def smollm2() -> None:
    """SmolLM2-135M-Instruct at full precision: each Prompt alone, then all at once, twice."""
    for streams in (1, len(PROMPTS)):
        peers = dict(fp32_peers(streams, False, SMOLLM2))
        peers |= engines.llama_cpp_forms(SMOLLM2, "f16", streams, 8 if streams == 1 else 0)
        peers |= engines.llama_cpp_forms(SMOLLM2, "bf16", streams, 0)
        ours: Engines = {
            OURS: engines.ours("--model", SMOLLM2),
            NO_SPECULATION: engines.ours("--model", SMOLLM2, "--no-speculation"),
        }
        batches = [[prompt] for prompt in PROMPTS] if streams == 1 else [PROMPTS] * 2
        samples = take_turns({**ours, **peers}, batches, TOKENS)
        require_same_tokens(samples, list(ours))
        speeds = {name: speed(runs) for name, runs in samples.items()}
        compare(f"Tokens/s, {streams} at once", speeds)
