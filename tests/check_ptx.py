"""Fail if PTX has an instruction whose result may differ from a CPU's: python check_ptx.py FILE"""

import re
import sys
from collections import Counter
from pathlib import Path

INSTRUCTION = re.compile(r"^\s*\{?\s*(?:@!?%\w+\s+)?([a-z]\w*(?:\.[\w:]+)+)", re.M)
FLOAT = re.compile(r"b?f(16|32|64)(x2)?|tf32")

# Their results are not rounded.
EXACT = {"ld", "st", "mov", "selp", "setp", "abs", "neg", "max", "min"}
# Without `.rn`, the driver's compiler may fuse or approximate these.
ROUNDED = {"add", "sub", "mul", "fma", "div", "rcp", "sqrt", "cvt"}
WIDENINGS = {"cvt.f32.f16", "cvt.f64.f32"}


def is_exact(instruction: str) -> bool:
    name, *modifiers = instruction.split(".")
    # What a called function does cannot be seen here.
    if name == "call" or {"approx", "ftz", "full", "sat"} & set(modifiers):
        return False
    if name in EXACT or instruction in WIDENINGS or not any(map(FLOAT.fullmatch, modifiers)):
        return True
    return name in ROUNDED and "rn" in modifiers


def main() -> None:
    counts = Counter(INSTRUCTION.findall(Path(sys.argv[1]).read_text()))
    faults = [f"{count} of {name}" for name, count in counts.items() if not is_exact(name)]
    if faults or not counts["fma.rn.f32"]:
        sys.exit(f"{sys.argv[1]} is not exact: it has {', '.join(faults) or 'no fma.rn.f32'}")
    print(f"All {counts.total()} instructions round as a CPU's do.")


if __name__ == "__main__":
    main()
