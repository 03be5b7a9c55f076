"""The page at / in headless Chromium. Screenshots go to target/e2e."""

import os
import shutil

import pytest
from conftest import FIXTURES, GPT2, TARGET, cases, serve, start
from fleet import free_port
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = shutil.which(os.environ.get("CHROMIUM", "chromium"))
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    page = browser.new_page(viewport={"width": 900, "height": 640})
    problems = []
    page.on("pageerror", lambda error: problems.append(error))

    def go(url):
        page.on("request", lambda r: r.url.startswith((url, "data:")) or problems.append(r.url))
        page.goto(url)
        page.get_by_label("Temperature").fill("0")
        return page

    yield go
    page.close()
    assert not problems


def generate(page, prompt, max_tokens):
    page.get_by_label("Max Tokens").fill(str(max_tokens))
    page.get_by_label("Prompt").fill(prompt)
    page.keyboard.press("Control+Enter")


def test_tokens_are_shaded_and_show_their_alternatives(visit, gpt2):
    page, case = visit(gpt2), cases("gpt2_greedy.jsonl")[0]
    expect(page.locator("#model")).to_contain_text(GPT2)
    generate(page, case["prompt"], case["max_tokens"])
    expect(page.get_by_role("status")).to_contain_text(f"Done. {case['max_tokens']} Tokens")
    expect(page.get_by_role("status")).to_contain_text("tokens/s")
    assert page.get_by_label("Output").text_content() == case["prompt"] + case["completion"]
    tokens = page.locator(".token")
    shades = tokens.evaluate_all("all => all.map(one => getComputedStyle(one).backgroundColor)")
    assert len(set(shades)) > 10
    tokens.nth(2).hover()
    expect(page.get_by_role("tooltip").locator("div")).to_have_count(5)
    expect(page.locator(".chosen")).to_contain_text(f'"{tokens.nth(2).text_content()}"')
    page.screenshot(path=TARGET / "e2e/wide.png")


def test_it_works_by_keyboard_on_a_narrow_screen(visit, gpt2):
    page = visit(gpt2)
    page.set_viewport_size({"width": 320, "height": 640})
    generate(page, "x" * 60 + " Once upon a time", 20)
    expect(page.get_by_role("status")).to_contain_text("Done.")
    for _ in range(6):
        page.keyboard.press("Tab")
    expect(page.get_by_label("Output")).to_be_focused()
    for token in page.locator(".token").all():
        page.keyboard.press("ArrowRight")
        expect(token).to_contain_class("current")
        assert page.evaluate("document.documentElement.scrollWidth") <= 320
    page.screenshot(path=TARGET / "e2e/narrow.png", full_page=True)
    page.keyboard.press("Escape")
    expect(page.get_by_role("tooltip")).to_be_hidden()


@pytest.mark.parametrize("by_key", [False, True])
def test_a_generation_can_be_stopped(visit, gpt2, by_key):
    page = visit(gpt2)
    generate(page, "Once upon a time", 512)
    expect(page.locator(".token").first).to_be_visible()
    if by_key:
        page.keyboard.press("Escape")
    else:
        page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("status")).to_contain_text("Stopped.")
    assert page.locator(".token").count() < 512


def test_output_is_never_markup_and_errors_are_shown(visit, gpt2):
    page = visit(gpt2)
    generate(page, "<b>bold</b> " * 8, 14)
    expect(page.get_by_role("status")).to_contain_text("Done.")
    assert "<b>bold</b>" in "".join(page.locator(".token").all_text_contents())
    assert page.locator("b").count() == 0
    generate(page, "a " * 1100, 1)
    expect(page.get_by_role("status")).to_contain_text("The Prompt has 1101 Tokens")
    expect(page.get_by_label("Output")).to_contain_text("<b>bold</b>")


def test_a_model_with_a_template_chats(visit, smollm2):
    page = visit(smollm2)
    expect(page.get_by_label("Mode", exact=True)).to_have_value("Chat")
    for turn, question in enumerate(["What is the capital of France?", "And of Italy?"]):
        generate(page, question, 40)
        expect(page.locator(".user")).to_have_count(turn + 1)
        expect(page.get_by_role("status")).to_contain_text("Done.")
    expect(page.get_by_label("Output")).to_contain_text("Rome")
    page.locator(".token").last.hover()
    page.screenshot(path=TARGET / "e2e/chat.png")
    page.get_by_role("button", name="New chat").click()
    expect(page.get_by_label("Output")).to_be_empty()
    expect(page.locator("#earlier")).to_contain_text("Rome")


def test_a_system_message_and_a_schema_shape_the_reply(visit, smollm2):
    page = visit(smollm2)
    page.get_by_label("System message").fill("Be brief.")
    page.get_by_label("JSON Schema").fill("{")
    generate(page, "Where is the Louvre?", 40)
    expect(page.get_by_role("status")).to_contain_text("The JSON Schema is not valid JSON")
    page.get_by_label("JSON Schema").fill('{"const": {"city": "Paris"}}')
    with page.expect_request("**/chat/completions") as sent:
        generate(page, "Where is the Louvre?", 40)
    assert sent.value.post_data_json["messages"][0] == {"role": "system", "content": "Be brief."}
    expect(page.get_by_label("Output")).to_contain_text('{"city": "Paris"}')
    page.screenshot(path=TARGET / "e2e/schema.png")


def test_it_asks_for_the_key(visit, tmp_path):
    with serve(tmp_path, "--model", FIXTURES / "tiny/llama", "--api-key", "right") as url:
        page = visit(url)
        key, status = page.get_by_label("API key"), page.get_by_role("status")
        expect(status).to_contain_text("needs an API key")
        page.screenshot(path=TARGET / "e2e/key.png")
        key.fill("wrong")
        key.press("Enter")
        expect(status).to_contain_text("This server does not know that API key.")
        key.fill(" right ")
        key.press("Enter")
        expect(page.get_by_label("Mode", exact=True)).to_have_value("Chat")
        expect(key).to_be_hidden()
        generate(page, "a", 3)
        expect(status).to_contain_text("Done.")


def test_any_model_that_generates_can_be_chosen(visit, tmp_path):
    names = [str(FIXTURES / "tiny" / name) for name in ("bert", "llama", "plain")]
    with serve(tmp_path, *(f"--model={name}" for name in names)) as url:
        page, case = visit(url), cases("tiny/plain.jsonl")[0]
        expect(page.locator("#choice option")).to_have_text(names[1:])
        expect(page.locator("#mode")).to_have_value("Chat")
        generate(page, "Remember me", 2)
        expect(page.get_by_role("status")).to_contain_text("Done.")
        page.locator("#choice").select_option(names[2])
        expect(page.locator("#mode")).to_be_hidden()
        generate(page, case["prompt"], case["max_tokens"])
        expect(page.get_by_label("Output")).to_have_text(case["prompt"] + case["completion"])
        page.locator("#choice").select_option(names[1])
        expect(page.locator(".user")).to_have_text("Remember me")


def test_it_follows_a_server_that_stops_and_comes_back_with_another_model(visit, tmp_path):
    port, log = ["--port", str(free_port())], tmp_path / "server.log"
    with start(log, *port, "--model", FIXTURES / "tiny/llama") as (_, url):
        page = visit(url)
        status = page.get_by_role("status")
        generate(page, "Remember me", 3)
        expect(status).to_contain_text("Done.")
    expect(page.locator("#model")).to_contain_text("cannot be reached")
    generate(page, "Once", 3)
    expect(status).to_contain_text("cannot be reached")
    with start(log, *port, "--model", FIXTURES / "tiny/plain"):
        expect(status).to_contain_text("Ctrl+Enter")
        expect(page.locator("#mode")).to_be_hidden()
        expect(page.get_by_label("Prompt")).to_have_value("Once")
        generate(page, "Once", 1)
        expect(status).to_contain_text("Done. 1 Token,")
        expect(page.locator("#earlier")).to_contain_text("Remember me")


def test_it_says_when_the_server_loads_and_when_it_dies_doing_so(visit, smollm2):
    page = visit(smollm2)
    page.route("**/health", lambda route: route.fulfill(status=503, json={"status": "loading"}))
    page.reload()
    generate(page, "Hi", 3)
    expect(page.get_by_role("status")).to_contain_text("still loading")
    page.route("**/health", lambda route: route.abort())
    expect(page.locator("#model")).to_contain_text("cannot be reached")
    page.unroute("**/health")
    expect(page.get_by_role("status")).to_contain_text("Ctrl+Enter")
    expect(page.locator("#mode")).to_have_value("Chat")
    expect(page.get_by_label("Prompt")).to_have_value("Hi")


def test_a_double_click_on_stop_only_stops(visit, gpt2):
    page, sent = visit(gpt2), []
    page.on("request", lambda request: request.method == "POST" and sent.append(request))
    generate(page, "Once upon a time", 512)
    expect(page.locator(".token").first).to_be_visible()
    page.get_by_role("button", name="Stop").dblclick(delay=100)
    expect(page.get_by_role("status")).to_contain_text("Stopped.")
    assert len(sent) == 1 and page.locator(".token").count() > 0


def test_no_change_of_mode_no_reload_and_no_new_run_loses_anything(visit, smollm2):
    page = visit(smollm2)
    output, status = page.get_by_label("Output"), page.get_by_role("status")
    generate(page, "Name three fruits.", 4)
    expect(status).to_contain_text("cut at Max Tokens")
    expect(output.locator(".note")).to_contain_text("cut at Max Tokens")
    chat = output.text_content()
    page.locator("#mode").select_option("Text")
    for prompt in ("One, two,", "A, B,"):
        generate(page, prompt, 2)
        expect(output).to_contain_text(prompt)
        expect(status).to_contain_text("Done.")
    text = output.text_content()
    page.get_by_label("Prompt").fill("Not sent yet")
    page.reload()
    expect(page.get_by_label("Prompt")).to_have_value("Not sent yet")
    expect(output).to_have_text(text)
    expect(page.locator("#earlier")).to_contain_text("One, two,")
    page.locator("#mode").select_option("Chat")
    expect(output).to_have_text(chat)


def test_on_a_phone_a_reply_is_in_sight_and_the_controls_fit_a_finger(visit, smollm2):
    page = visit(smollm2)
    page.set_viewport_size({"width": 360, "height": 600})
    for turn in range(3):
        generate(page, "Count to twenty.\n" * 6, 24)
        expect(page.locator(".user")).to_have_count(turn + 1)
        expect(page.get_by_role("status")).to_contain_text("Done.")
        expect(page.locator(".token").last).to_be_in_viewport(timeout=5000)
    for control in page.locator(":is(button, input, select, textarea):visible").all():
        assert control.bounding_box()["height"] >= 44
    page.screenshot(path=TARGET / "e2e/phone.png")
