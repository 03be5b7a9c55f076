"""The part of the benchmark with recurrent layers."""

import os
from contextlib import ExitStack

import chat_engines
from engines import OURS
from gguf_race import PROMPT, long_prompt, turns
from measure import table, target
from models import QWEN3_5, gguf_file
from real_size import FOLDER, LONG, chat

# Each column, with its target over llama.cpp.
COLUMNS = {"One stream": 1.2, "16 streams": 1.4, "Prefill of 512": 1.4}

# Our file, and the files that llama.cpp may choose from.
FILES = {"bf16": ["f16", "bf16"], "q4_k_m": ["q4_k_m"]}


def hybrid() -> None:
    """Random weights of Qwen3.5-0.8B's shape, without speculation: 4 chats of 32 Tokens, 16 at
    once, and a Prompt of 512 Tokens twice. Then our decoding after 512 and after 4,096 Tokens.
    $FORMS names our files."""
    prompts = [chat(line) for line in (FOLDER / "chat_prompts.txt").read_text().splitlines()]
    for form in [form for form in FILES if form in os.environ.get("FORMS", form).split()]:
        every = {OURS: chat_engines.ours("--no-speculation", model=str(gguf_file(QWEN3_5, form)))}
        every |= {f"llama.cpp {one}": chat_engines.llama_cpp(one, QWEN3_5) for one in FILES[form]}
        with ExitStack() as stack:
            running = {name: stack.enter_context(engine) for name, engine in every.items()}
            turns(running, [prompts], 2)
            columns = [turns(running, [[prompt] for prompt in prompts[0::4]], 32)]
            columns += [turns(running, [prompts], 32), *long_prompt(running, PROMPT, 2)]
            _, later = long_prompt({OURS: running[OURS]}, LONG, 1)
        rows = [[name, *(f"{column[name]:.1f}" for column in columns)] for name in every]
        table([form, *COLUMNS, "Decoding after it"], rows)
        print(f"Our decoding after {LONG:,} Tokens: {later[OURS]:.1f}\n")
        for (heading, least), column in zip(COLUMNS.items(), columns):
            target(
                f"{heading}, times llama.cpp", column.pop(OURS) / max(column.values()), least=least
            )
