"""Installs what `make dist` built as a user without Rust would, and checks the installed binary.

Usage: check_dist.py FOLDER COMMAND...
COMMAND runs last, with the installed binary's path in the variable BINARY.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import venv
from pathlib import Path

NAME = "vllm_inferencer"
GREEDY = Path(__file__).parent / "fixtures/gpt2_greedy.jsonl"
NEWEST_GLIBC = (2, 28)


def check_sums(folder: Path, files: list[Path]) -> None:
    listed = {tuple(line.split()) for line in (folder / "SHA256SUMS").read_text().splitlines()}
    assert listed == {(hashlib.sha256(file.read_bytes()).hexdigest(), file.name) for file in files}


def check_glibc(binary: bytes) -> None:
    needed = {(2, int(minor)) for minor in re.findall(rb"\0GLIBC_2\.(\d+)", binary)}
    assert max(needed) <= NEWEST_GLIBC, f"the binary needs glibc {max(needed)}"


def check_generation(home: Path) -> None:
    """The PATH has only the environment's own programs, so neither Rust nor a C compiler."""
    case = json.loads(GREEDY.read_text("utf-8").splitlines()[0])
    command = [NAME, "--prompt", case["prompt"], "--max-tokens", str(case["max_tokens"])]
    variables = os.environ | {"PATH": str(home / "bin")}
    text = subprocess.check_output(command, cwd=home, env=variables, encoding="utf-8")
    assert text == f"{case['prompt']}{case['completion']}\n", text
    print(text)


def main(folder: Path, command: list[str]) -> int:
    [wheel], [tarball] = folder.glob("*.whl"), folder.glob("*.tar.gz")
    check_sums(folder, [wheel, tarball])
    with tempfile.TemporaryDirectory() as temporary:
        home = Path(temporary)
        venv.create(home, with_pip=True)
        subprocess.run([home / "bin/pip", "install", "--quiet", "--no-index", wheel], check=True)
        installed = home / "bin" / NAME
        with tarfile.open(tarball) as archive:
            packed = archive.extractfile(NAME)
            assert packed and packed.read() == installed.read_bytes()
            assert archive.getmember(NAME).mode == 0o755
        if sys.platform == "linux":
            check_glibc(installed.read_bytes())
        check_generation(home)
        return subprocess.call(command, env=os.environ | {"BINARY": str(installed)})


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), sys.argv[2:]))
