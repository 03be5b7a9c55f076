"""Requests that schemathesis makes up from /openapi.json, valid and not."""

import subprocess
import sys
from pathlib import Path

from conftest import FIXTURES, serve

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
]


def test_no_request_gets_a_5xx_or_an_undescribed_answer(tmp_path):
    names = ["llama", "bert", "qwen3_reranker", "modernbert_classifier"]
    models = [f"--model={FIXTURES}/tiny/{name}" for name in names]
    with serve(tmp_path, *models) as url:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{url}/openapi.json"]
        command += ["--checks", ",".join(CHECKS), "--max-examples", "60", "--seed", "1"]
        # Some bodies ask for thousands of choices, and most made-up ids are no path.
        command += ["--request-timeout", "120", "--suppress-health-check", "filter_too_much"]
        outcome = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    print(outcome.stdout)
    assert outcome.returncode == 0, outcome.stderr
