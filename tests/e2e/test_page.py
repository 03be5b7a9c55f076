"""The page at / in headless Chromium. Screenshots go to target/e2e."""

import json
import os
import re
import shutil

import pytest
from conftest import FIXTURES, GPT2, TARGET, cases, serve, start
from fleet import free_port
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=120_000)

DESKTOP, PHONE = {"width": 900, "height": 640}, {"width": 360, "height": 600}
FREE, LIMITED = (f"an-owner-with-a-long-name/a-Model-with-a-long-name-{end}" for end in "AB")
# Answers a generating request with a stream that the test writes, and stops the page's clock.
SCRIPTED_FETCH = """() => {
  const real = fetch;
  performance.now = () => window.time ?? 0;
  window.fetch = async (path, request) => {
    if (!path.endsWith("completions")) return real(path, request);
    return new Response(new ReadableStream({ start(stream) {
      window.write = (text) => stream.enqueue(new TextEncoder().encode(text));
      request.signal.addEventListener("abort", () => stream.error(request.signal.reason));
    } }));
  };
}"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = shutil.which(os.environ.get("CHROMIUM", "chromium"))
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    page = browser.new_page(viewport=DESKTOP)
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


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Two chat Models with a context of 256 Tokens, and a response cache."""
    folder, model = tmp_path_factory.mktemp("tiny"), str(FIXTURES / "tiny/llama")
    models = [{"id": model, "name": FREE}, {"id": model, "name": LIMITED, "max_tokens": 3}]
    (folder / "models.yaml").write_text(json.dumps({"models": models}))
    with serve(folder, "--models", folder / "models.yaml", "--response-cache-ttl", "600") as url:
        yield url


def generate(page, prompt, max_tokens=None):
    if max_tokens:
        page.get_by_label("Max Tokens").fill(str(max_tokens))
    page.get_by_label("Prompt").fill(prompt)
    page.keyboard.press("Control+Enter")


def finish(page, prompt, max_tokens=None):
    """Generates, and waits for the end of the run."""
    generate(page, prompt, max_tokens)
    expect(page.get_by_role("button", name="Generate")).to_be_visible()


def begin_scripted_run(page):
    """Starts a run in Text mode, whose stream `send` then writes."""
    page.evaluate(SCRIPTED_FETCH)
    generate(page, "Once")
    page.wait_for_function("() => window.write")


def stream(*events):
    return "".join(f"data: {e if e == '[DONE]' else json.dumps(e)}\n\n" for e in events)


def send(page, *events, time=0):
    text = stream(*events)
    page.evaluate("([text, time]) => { window.time = time; write(text) }", [text, time])


def chunk(*tokens):
    top = [{"a": -1, "b": -2, "c": -3, "d": -4, token: -0.7} for token in tokens]
    logprobs = {"tokens": tokens, "token_logprobs": [-0.7] * len(tokens), "top_logprobs": top}
    return {"model": GPT2, "choices": [{"text": "".join(tokens), "logprobs": logprobs}]}


def send_lines(page, count):
    shown = page.locator(".token").count()
    send(page, *[chunk(" word"), chunk("\n")] * count)
    expect(page.locator(".token")).to_have_count(shown + 2 * count)


def test_tokens_are_shaded_and_show_their_alternatives(visit, gpt2):
    page, case = visit(gpt2), cases("gpt2_greedy.jsonl")[0]
    expect(page.locator("#model")).to_contain_text(GPT2)
    generate(page, case["prompt"], case["max_tokens"])
    expect(page.get_by_role("status")).to_contain_text(f"Done. {case['max_tokens']} Tokens")
    expect(page.get_by_role("status")).to_contain_text("tokens/s")
    assert page.locator(".answer").text_content() == case["prompt"] + case["completion"]
    tokens = page.locator(".token")
    shades = tokens.evaluate_all("all => all.map(one => getComputedStyle(one).backgroundColor)")
    assert len(set(shades)) > 10
    tokens.nth(2).hover()
    expect(page.get_by_role("tooltip").locator("div")).to_have_count(5)
    expect(page.locator(".chosen")).to_contain_text(f'"{tokens.nth(2).text_content()}"')
    page.screenshot(path=TARGET / "e2e/wide.png")


def test_it_works_by_keyboard_on_a_narrow_screen(visit, gpt2):
    page = visit(gpt2)
    page.get_by_label("Max Tokens").fill("20")
    page.set_viewport_size({"width": 320, "height": 640})
    generate(page, "x" * 60 + " Once upon a time")
    expect(page.get_by_role("status")).to_contain_text("Done.")
    page.keyboard.press("Shift+Tab")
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
        expect(page.locator("#choices label")).to_have_text(names[1:])
        expect(page.locator("#mode")).to_have_value("Chat")
        generate(page, "Remember me", 2)
        expect(page.get_by_role("status")).to_contain_text("Done.")
        page.get_by_role("radio", name=names[2]).check()
        expect(page.locator("#mode")).to_be_hidden()
        generate(page, case["prompt"], case["max_tokens"])
        expect(page.locator(".answer")).to_have_text(case["prompt"] + case["completion"])
        page.get_by_role("radio", name=names[1]).check()
        expect(page.locator(".user")).to_have_text("Remember me")


def test_reasoning_is_set_apart_and_is_not_sent_back(visit, tiny):
    page, score = visit(tiny), {"token": "a", "logprob": -1, "top_logprobs": []}
    deltas = [{"reasoning_content": "Hmm"}, {"content": "Yes"}]
    choices = [{"delta": delta, "logprobs": {"content": [score]}} for delta in deltas]
    body = stream(*({"model": FREE, "choices": [choice]} for choice in choices), "[DONE]")
    page.route("**/completions", lambda route: route.fulfill(body=body))
    finish(page, "Well?")
    expect(page.locator(".reasoning.token")).to_have_text("Hmm")
    with page.expect_request("**/completions") as sent:
        finish(page, "Sure?")
    assert sent.value.post_data_json["messages"][1] == {"role": "assistant", "content": "Yes"}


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
    page.get_by_label("Max Tokens").fill("24")
    page.set_viewport_size(PHONE)
    for turn in range(3):
        generate(page, "Count to twenty.\n" * 6)
        expect(page.locator(".user")).to_have_count(turn + 1)
        expect(page.get_by_role("status")).to_contain_text("Done.")
        expect(page.locator(".token").last).to_be_in_viewport(timeout=5000)
    page.screenshot(path=TARGET / "e2e/phone.png")
    page.get_by_text("Settings").click()
    expect(page.get_by_label("Max Tokens")).to_be_visible()
    for control in page.locator(":is(button, input, select, textarea):visible").all():
        assert control.bounding_box()["height"] >= 44


# The page names the true cause.


@pytest.mark.parametrize(
    ("model", "words", "max_tokens", "cause"),
    [
        (FREE, 1, 2, "cut at Max Tokens"),
        (FREE, 220, 100, "context of 256 Tokens is full"),
        (LIMITED, 1, 100, "the server's limit of 3 Tokens (--max-tokens-limit)"),
    ],
    ids=["max-tokens", "context", "limit"],
)
def test_a_cut_answer_names_what_cut_it(visit, tiny, model, words, max_tokens, cause):
    page = visit(tiny)
    page.get_by_role("radio", name=model).check()
    generate(page, " a" * words, max_tokens)
    expect(page.locator(".note")).to_contain_text(cause)


def test_a_reload_during_a_reply_is_not_blamed_on_the_connection(visit, smollm2):
    page = visit(smollm2)
    page.get_by_label("JSON Schema").fill('{"type": "string", "minLength": 2000}')
    generate(page, "Tell a story.", 2000)
    expect(page.locator(".token").first).to_be_visible()
    page.reload()
    expect(page.locator(".note")).to_contain_text("the page was reloaded")
    expect(page.locator(".token").first).to_be_visible()


def test_an_answer_that_a_dropped_page_saved_does_not_look_finished(visit, gpt2):
    page = visit(gpt2)
    begin_scripted_run(page)
    send_lines(page, 1)
    page.evaluate("""() => {
      document.dispatchEvent(new Event("visibilitychange"));
      Storage.prototype.setItem = () => {};
    }""")
    page.reload()
    expect(page.locator(".note")).to_contain_text("the page was reloaded or left")


def test_a_chat_that_does_not_fit_names_the_part_to_shorten(visit, tiny):
    page = visit(tiny)
    status, system = page.get_by_role("status"), page.get_by_label("System message")
    for turns in range(2):
        system.fill(" a" * 300)
        generate(page, "a", 2)
        expect(status).to_contain_text("Shorten the system message.")
        system.fill("")
        generate(page, " a" * 300)
        expect(status).to_contain_text("The Prompt does not fit")
        generate(page, " a" * 150)
        expect(status).to_contain_text("Start a New chat" if turns else "Done.")


def test_a_status_with_no_reason_is_not_taken_for_a_stopped_server(visit, gpt2):
    page = visit(gpt2)
    page.route("**/completions", lambda route: route.fulfill(status=504, body="<h1>Late</h1>"))
    generate(page, "Once")
    expect(page.get_by_role("status")).to_contain_text("answered 504")


def test_a_failure_to_list_the_models_passes(visit, tiny):
    page, busy = visit(tiny), {"error": {"message": "no room", "code": "overloaded"}}
    expect(page.locator("#mode")).to_be_visible()
    page.route("**/v1/models", lambda route: route.fulfill(status=503, json=busy))
    page.reload()
    expect(page.get_by_role("status")).to_contain_text("too busy")
    page.unroute("**/v1/models")
    expect(page.get_by_role("status")).to_contain_text("Ctrl+Enter")


# No work is lost.


@pytest.mark.parametrize("typed", ["Once upon a time", "Why is the sky blue?"])
def test_a_typed_prompt_that_equals_a_sample_stays(visit, tiny, typed):
    page = visit(tiny)
    expect(page.get_by_label("Prompt")).to_have_value("Why is the sky blue?")
    page.get_by_label("Prompt").fill(typed)
    page.reload()
    for mode in ("Chat", "Text"):
        page.locator("#mode").select_option(mode)
        expect(page.get_by_label("Prompt")).to_have_value(typed)


def test_enter_in_a_setting_starts_a_run_and_never_stops_one(visit, gpt2):
    page = visit(gpt2)
    page.evaluate(SCRIPTED_FETCH)
    page.get_by_label("Seed").press("Enter")
    page.wait_for_function("() => window.write")
    for setting in ("Max Tokens", "Temperature", "Seed"):
        page.get_by_label(setting).press("Enter")
        send_lines(page, 1)
    expect(page.get_by_role("button", name="Stop")).to_be_visible()


def test_escape_closes_the_alternatives_before_it_stops_a_run(visit, gpt2):
    page = visit(gpt2)
    begin_scripted_run(page)
    send_lines(page, 1)
    page.get_by_label("Output").press("Home")
    page.keyboard.press("Escape")
    expect(page.get_by_role("tooltip")).to_be_hidden()
    send_lines(page, 1)
    page.keyboard.press("Escape")
    expect(page.get_by_role("status")).to_contain_text("Stopped.")


def test_a_typed_key_is_used_without_its_button_and_is_never_stored(visit, tmp_path):
    with serve(tmp_path, "--model", FIXTURES / "tiny/llama", "--api-key", "sesame") as url:
        page = visit(url)
        key, status = page.get_by_label("API key"), page.get_by_role("status")
        for typed, said in [("sesam", "does not know"), ("“sesame”", "not ASCII")]:
            key.fill(typed)
            page.get_by_role("button", name="Generate").click()
            expect(status).to_contain_text(said)
            expect(key).to_have_value(typed)
        key.fill("sesame")
        page.get_by_role("button", name="Generate").click()
        expect(status).to_contain_text("Done.")
        expect(page.locator(".user")).to_have_text("Once upon a time")
        assert "sesam" not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")


def test_an_answer_that_breaks_its_schema_keeps_its_text(visit, gpt2):
    page = visit(gpt2)
    error = {"message": "the answer breaks <b>uniqueItems</b>", "code": "schema_not_met"}
    begin_scripted_run(page)
    send(page, chunk("[1, 1]"), {"error": error}, "[DONE]")
    expect(page.get_by_role("status")).to_contain_text("Failed.")
    page.reload()
    expect(page.locator(".answer")).to_have_text("Once[1, 1]")
    expect(page.locator(".note.failed")).to_have_text("The answer breaks <b>uniqueItems</b>.")
    page.route("**/completions", lambda route: route.fulfill(status=400, json={"error": error}))
    generate(page, "Twice")
    expect(page.get_by_role("status")).to_have_text("The answer breaks <b>uniqueItems</b>.")
    expect(page.locator(".answer")).to_have_text("Once[1, 1]")


def test_it_says_when_the_browser_cannot_store_an_answer(visit, tiny):
    page = visit(tiny)
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('full') } }")
    generate(page, "Store me", 2)
    expect(page.get_by_role("status")).to_contain_text("a reload would lose the answer")


def test_the_seed_under_a_sampled_answer_gives_that_answer_again(visit, gpt2):
    page = visit(gpt2)
    page.get_by_label("Temperature").fill("2")
    finish(page, "Once", 4)
    answer, author = (page.locator(part).text_content() for part in (".answer", ".author"))
    page.get_by_label("Seed").fill(re.search(r"seed (\d+)", author)[1])
    finish(page, "Once")
    expect(page.locator("#earlier")).to_contain_text(author)
    assert page.locator(".answer").text_content() == answer


# Nothing is out of sight.

SCREENS = pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])


@SCREENS
def test_alternatives_open_inside_the_window(visit, gpt2, screen):
    page = visit(gpt2)
    page.set_viewport_size(screen)
    begin_scripted_run(page)
    send_lines(page, 40)
    send(page, *[chunk(" word")] * 30)
    expect(page.locator(".token")).to_have_count(110)
    for token in page.locator(".token").all()[-12:]:
        token.hover()
        expect(token).to_contain_class("current")
        expect(page.get_by_role("tooltip")).to_be_in_viewport(ratio=1)


def test_a_tap_shows_the_alternatives_and_a_tap_elsewhere_hides_them(browser, gpt2):
    with browser.new_page(viewport=PHONE, has_touch=True, is_mobile=True) as page:
        page.goto(gpt2)
        begin_scripted_run(page)
        send_lines(page, 30)
        page.locator(".token").nth(58).tap()
        expect(page.get_by_role("tooltip")).to_be_in_viewport(ratio=1)
        page.get_by_role("heading").tap()
        expect(page.get_by_role("tooltip")).to_be_hidden()


def test_arrow_keys_scroll_the_output(visit, gpt2):
    page = visit(gpt2)
    tokens, output = page.locator(".token"), page.get_by_label("Output")
    begin_scripted_run(page)
    send_lines(page, 30)
    # A pointer at rest must not take the selection as the text scrolls by.
    tokens.nth(50).hover()
    output.press("Home")
    expect(tokens.first).to_be_in_viewport()
    for _ in range(50):
        page.keyboard.press("ArrowRight")
    expect(tokens.nth(50)).to_contain_class("current")
    expect(tokens.nth(50)).to_be_in_viewport()
    expect(tokens.last).not_to_be_in_viewport()
    for _ in range(10):
        page.keyboard.press("ArrowDown")
    expect(tokens.last).to_be_in_viewport()


@SCREENS
def test_stop_and_the_prompt_stay_in_place_during_a_run(visit, gpt2, screen):
    page = visit(gpt2)
    page.set_viewport_size(screen)
    begin_scripted_run(page)
    controls = [page.get_by_role("button", name="Stop"), page.get_by_label("Prompt")]
    places = [control.bounding_box() for control in controls]
    for _ in range(3):
        send_lines(page, 15)
        expect(page.locator(".token").last).to_be_in_viewport()
        assert [control.bounding_box() for control in controls] == places
    for control in controls:
        expect(control).to_be_in_viewport(ratio=1)


def test_a_run_does_not_pull_a_reader_back_to_the_end(visit, gpt2):
    page = visit(gpt2)
    begin_scripted_run(page)
    send_lines(page, 40)
    page.get_by_label("Output").press("Home")
    send_lines(page, 40)
    send(page, "[DONE]")
    expect(page.get_by_role("status")).to_contain_text("Done.")
    expect(page.locator(".token").first).to_be_in_viewport()


def test_a_schema_of_many_lines_is_shown_whole(visit, gpt2):
    box = visit(gpt2).get_by_label("JSON Schema")
    box.fill(json.dumps({"enum": list("abcdefgh")}, indent=2))
    assert box.evaluate("box => box.scrollHeight <= box.clientHeight")


def test_long_model_names_are_whole_and_each_answer_names_its_model(visit, tiny):
    page = visit(tiny)
    for name in (FREE, LIMITED):
        label = page.locator("#choices").get_by_text(name)
        expect(label).to_be_in_viewport(ratio=1)
        label.click()
        finish(page, "Who?", 2)
    expect(page.locator("#model")).to_have_text(f"{LIMITED} on cpu")
    page.reload()
    expect(page.locator(".author")).to_have_text([FREE, LIMITED])
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("#earlier")).to_contain_text(re.compile(f"{FREE}.*{LIMITED}", re.S))


def test_folded_settings_say_what_is_set_and_open_at_a_wrong_value(visit, tiny):
    page = visit(tiny)
    page.get_by_label("System message").fill("Be brief.")
    page.get_by_label("JSON Schema").fill("{}")
    page.get_by_label("Temperature").fill("3")
    page.set_viewport_size(PHONE)
    expect(page.get_by_label("Temperature")).to_be_hidden()
    expect(page.locator("#gist")).to_have_text("Chat, system message, JSON Schema")
    generate(page, "Hi")
    expect(page.get_by_label("Temperature")).to_be_focused()


# Nothing misleads.


def test_an_example_is_not_taken_for_a_schema(visit, tiny):
    page = visit(tiny)
    for example in ('{"name": "string"}', '{"title": "string"}', '["string"]', "null"):
        page.get_by_label("JSON Schema").fill(example)
        finish(page, "Hi", 2)
        expect(page.get_by_role("status")).to_contain_text("no keyword that shapes the answer")
    expect(page.get_by_label("Output")).to_be_empty()


def test_a_word_that_is_no_keyword_is_named_under_the_answer(visit, gpt2):
    page = visit(gpt2)
    properties = {"home": {"city": "string"}, "tag": {"const": {"any": 1}, "x-order": 1}}
    schema = {"type": "object", "properties": properties, "requried": ["home"]}
    page.get_by_label("JSON Schema").fill(json.dumps(schema))
    generate(page, "Once", 2)
    expect(page.locator(".note")).to_contain_text('no keyword "city" or "requried", so')


def test_a_schema_reaches_the_model_as_it_was_typed(visit, gpt2):
    page = visit(gpt2)
    properties = {"name": {"const": "a"}, "2024": {"const": "b"}}
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    page.get_by_label("JSON Schema").fill(json.dumps({"type": "object"} | schema))
    generate(page, "Once")
    expect(page.get_by_label("Output")).to_contain_text('{"name": "a", "2024": "b"}')


def test_tokens_a_second_leave_out_the_prefill(visit, gpt2):
    page = visit(gpt2)
    begin_scripted_run(page)
    for count, time in enumerate([5000, 5100, 5200], start=1):
        send(page, chunk(" word"), time=time)
        expect(page.locator(".token")).to_have_count(count)
    expect(page.get_by_role("status")).to_contain_text("10.0 tokens/s")
    expect(page.get_by_role("status")).to_contain_text("the first in 5000 ms")


def test_a_cached_answer_has_no_speed(visit, tiny):
    page = visit(tiny)
    page.locator("#mode").select_option("Text")
    for _ in range(2):
        finish(page, "Cache me", 4)
    expect(page.get_by_role("status")).to_have_text(
        "Done. 4 Tokens, from the server's response cache."
    )


def test_a_character_of_several_tokens_says_so(visit, gpt2):
    page = visit(gpt2)
    begin_scripted_run(page)
    send(page, chunk("x", "y"))
    page.locator(".token").hover()
    expect(page.get_by_role("tooltip")).to_contain_text("2 Tokens, together 24.7%")


def test_a_chat_leaves_an_empty_temperature_to_the_model(visit, tiny):
    page = visit(tiny)
    # A first visit, without the temperature that `visit` types.
    page.evaluate("() => { Storage.prototype.setItem = () => {} }")
    page.reload()
    for mode, temperature in [("Chat", None), ("Text", 0.8)]:
        page.locator("#mode").select_option(mode)
        with page.expect_request("**/completions") as sent:
            finish(page, "Hi", 1)
        assert sent.value.post_data_json["temperature"] == temperature
