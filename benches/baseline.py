"""The part of the benchmark that compares this build with an earlier one."""

import os
from statistics import median

import engines
from measure import PROMPTS, TOKENS, long_prompt, table, take_turns, target
from models import GPT2, SMOLLM2, SMOLLM2_360M

ALONE = [[prompt] for prompt in PROMPTS]


def compare_builds() -> None:
    """This build and the binary that $BASELINE names, taking turns. A ratio is the median of the
    turns' ratios. This is the target for exact weights: no figure may fall."""
    binary = os.environ.get("BASELINE")
    if not binary:
        print("\nSKIPPED: BASELINE is not set.")
        return
    long = [[long_prompt(variant, 512)] for variant in range(9)]
    # Name, flags, logprobs, batches, Tokens. Logprobs make it use the whole head.
    workloads: list[tuple[str, list[str], bool, list[list[str]], int]] = [
        ("one stream", [], False, ALONE, TOKENS),
        ("one exact pass a Token", ["--no-speculation"], True, ALONE[:9], TOKENS),
        ("16 streams", [], False, [PROMPTS] * 5, TOKENS),
        ("prefill", [], False, long, 1),
    ]
    ratios = {}
    for model in (GPT2, SMOLLM2, SMOLLM2_360M):
        for name, flags, logprobs, batches, tokens in workloads:
            flags = ["--model", model, "--no-prefix-cache", *flags]
            pair = {
                "ours": engines.ours(*flags, logprobs=logprobs),
                "baseline": engines.ours(*flags, binary=binary, logprobs=logprobs),
            }
            turns = list(zip(*take_turns(pair, batches, tokens).values()))
            if any(ours.ids != theirs.ids for ours, theirs in turns):
                raise RuntimeError(f"the builds generated different Tokens: {model}, {name}")
            ratios[model, name] = median(theirs.seconds / ours.seconds for ours, theirs in turns)
    table(["Model", "Work", "Ours ÷ baseline"], [[*key, f"{x:.2f}"] for key, x in ratios.items()])
    target("the least ratio, with 3% for noise", min(ratios.values()), least=0.97)
