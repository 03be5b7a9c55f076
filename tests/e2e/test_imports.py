"""The check of imports finds each way of going against them."""

import shutil
import subprocess
import sys

import pytest
from conftest import ROOT


@pytest.mark.parametrize(
    ("file", "line", "fault"),
    [
        ("generate/event.rs", "use super::sequence::Sequence;", "a circle"),
        ("generate/event.rs", "use super::sequence::*;", "a circle"),
        ("generate/event.rs", "use super::*;", "a circle"),
        ("generate/event.rs", "use crate::Engine;", "a circle"),
        ("ops/kv.rs", "use crate::model::*;", "not below it"),
        ("ops/kv.rs", "type Late = crate::generate::TokenLogprob;", "not below it"),
        ("cli/chat.rs", "use crate::server::ServerOptions;", "not below it"),
    ],
)
def test_an_import_against_the_layers_is_refused(tmp_path, file, line, fault):
    source = shutil.copytree(ROOT / "src", tmp_path / "src")
    (source / file).write_text(f"{line}\n{(source / file).read_text()}")
    command = [sys.executable, ROOT / "tests/check_imports.py", source]
    outcome = subprocess.run(command, capture_output=True, text=True)
    assert outcome.returncode == 1 and fault in outcome.stderr
