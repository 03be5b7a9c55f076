"""The check of the exact kernels' PTX, on instructions that it must refuse."""

import subprocess
import sys

import pytest
from conftest import ROOT

FINE = "\tfma.rn.f32 \t%f1, %f2, %f3, %f4;\n\tadd.s32 %r1, %r1, 1;\n\tcvt.f32.f16 %f1, %rs1;\n"


def check(folder, text):
    (folder / "a.ptx").write_text(text)
    command = [sys.executable, ROOT / "tests/check_ptx.py", folder / "a.ptx"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    "instruction",
    ["add.f32", "mul.rz.f32", "fma.rn.ftz.f32", "ex2.approx.f32", "div.full.f32", "atom.add.f32"],
)
def test_an_inexact_instruction_is_named(tmp_path, instruction):
    outcome = check(tmp_path, f"{FINE}\t@%p1 {instruction} %f1, %f2;\n")
    assert outcome.returncode == 1 and f"1 of {instruction}" in outcome.stderr


def test_exact_instructions_pass_but_an_empty_file_does_not(tmp_path):
    assert [check(tmp_path, text).returncode for text in (FINE, "")] == [0, 1]
