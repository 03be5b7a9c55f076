"""The command line as a person has it: through a pseudo-terminal."""

import json
import subprocess
from contextlib import contextmanager

import pexpect
from conftest import BINARY, FIXTURES, SMOLLM2, environment

TINY = ["--model", str(FIXTURES / "tiny/qwen3")]


@contextmanager
def terminal(*flags):
    env = environment({"TERM": "xterm"})
    child = pexpect.spawn(str(BINARY), ["--device", "cpu", *flags], env=env, encoding="utf-8")
    child.timeout, child.delaybeforesend, child.codec_errors = 120, None, "replace"
    with child:
        yield child


def type_in(child, keys):
    """Once the editor has turned on bracketed paste. Its echo is read, or both would block."""
    child.expect_exact("\x1b[?2004h")
    for at in range(0, len(keys), 200):
        child.send(keys[at : at + 200])
        if at + 200 < len(keys):
            child.expect_exact(keys[at + 190 : at + 200].split()[0])


def answer_to(child, keys):
    type_in(child, keys)
    child.expect(r'(\{"text":.*?\})\r\n')
    return json.loads(child.match[1])


def test_a_long_line_is_the_same_prompt_as_from_a_pipe():
    flags = ["--model", SMOLLM2, "--chat", "--json", "--max-tokens", "1"]
    line = "internationalization " * 300 + "the end"
    with terminal(*flags) as child:
        typed = answer_to(child, f"{line}\r")
    assert len(line) > 6000 and f"user\n{line}<|im_end|>" in typed["text"]


def test_a_paste_is_one_message_and_lines_can_be_edited_and_recalled():
    with terminal(*TINY, "--chat", "--json", "--max-tokens", "1") as child:
        assert "a\nb\nc" in answer_to(child, "\x1b[200~a\rb\rc\x1b[201~\r")["text"]
        type_in(child, "/new\r")
        assert "the cat" in answer_to(child, "cat\x01the \r")["text"]
        assert "the cats" in answer_to(child, "\x1b[As\r")["text"]
        type_in(child, "/help\r")
        child.expect_exact("stops a reply")
        type_in(child, "\x04")
        child.expect(pexpect.EOF)
    assert child.exitstatus == 0


def test_no_line_is_lost_where_the_terminal_does_not_mark_a_paste():
    with terminal(*TINY, "--chat", "--json", "--max-tokens", "1") as child:
        type_in(child, "one\rtwo\rthree\r")
        child.expect(r'"text":"[^"]*one[^"]*two[^"]*three')


def test_ctrl_c_stops_a_reply_and_the_conversation_goes_on():
    with terminal("--model", SMOLLM2, "--chat", "--regex", "Well( [a-z]{1,9}){2000}") as child:
        for _ in range(2):
            type_in(child, "Talk.\r")
            child.expect_exact("Well ")
            child.sendintr()
            child.expect_exact("Stopped.")
        type_in(child, "/exit\r")
        child.expect(pexpect.EOF)
    assert child.exitstatus == 0


def test_a_full_context_drops_the_oldest_turns_and_says_so():
    with terminal(*TINY, "--chat", "--json", "--max-tokens", "1") as child:
        answer_to(child, "zebra\r")
        for _ in range(40):
            if "zebra" not in answer_to(child, "the cat\r")["text"]:
                break
        assert "dropped the oldest" in child.before


def test_a_job_shows_its_progress_and_the_time_left(tmp_path):
    (tmp_path / "in.txt").write_text("a\n" * 50)
    files = ["--input", str(tmp_path / "in.txt"), "--output", str(tmp_path / "out.jsonl")]
    with terminal(*TINY, *files) as child:
        child.expect(r"\d+ of 50 rows \[.*\] \S+ left")


def test_bash_completes_a_flag():
    script = f"""source <({BINARY} --completions bash)
        COMP_WORDS=(vllm_inferencer --prompt-te) COMP_CWORD=1
        _vllm_inferencer vllm_inferencer --prompt-te vllm_inferencer; echo "${{COMPREPLY[@]}}" """
    assert subprocess.check_output(["bash", "-c", script], text=True) == "--prompt-template\n"
