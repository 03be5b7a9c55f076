"""The page's Questions mode in headless Chromium. Screenshots go to target/e2e."""

import pytest
import test_page
from conftest import TARGET
from playwright.sync_api import expect
from test_page import PHONE

browser, visit = test_page.browser, test_page.visit


@pytest.fixture
def page(visit, smollm2):
    page = visit(smollm2)
    page.locator("#mode").select_option("Questions")
    return page


def add_question(page, wording, kind, options):
    page.get_by_role("button", name="Add a question").click()
    page.keyboard.insert_text(wording)
    box = page.locator("#questions fieldset").last
    box.get_by_label("Type").select_option(label=kind)
    box.get_by_label("one per line").fill("\n".join(options))


def ask(page, text="Where is my parcel?"):
    page.get_by_label("Text to ask about").fill(text)
    page.keyboard.press("Control+Enter")


def test_each_option_gets_a_bar_in_the_typed_order_and_no_text_is_markup(page):
    years, levels = ["2024", "<b>never</b>", "1999"], ["Calm", "Annoyed", "Furious"]
    page.get_by_role("button", name="Remove question 1").click()
    add_question(page, "<b>When</b> was the order?", "One of", years)
    add_question(page, "How angry?", "Scale", levels)
    with page.expect_response("**/v1/systemone") as reply:
        ask(page, "I <b>ordered</b> in 1999 and want my money back!")
    expect(page.get_by_role("status")).to_contain_text("Done.")
    assert reply.value.request.post_data_json["questions"]["Question 2"]["criteria"] == years
    refund, year, mood = (reply.value.json()["answers"][f"Question {n}"] for n in (1, 2, 3))
    expected = [
        {"Yes": refund["noul"], "No": 1 - refund["noul"]},
        {option: year["probabilities"][option] for option in years},
        {level: mood["probabilities"][str(at)] for at, level in enumerate(levels)},
    ]
    answers = page.get_by_role("region", name="Answers")
    for bars, shares in zip(answers.get_by_role("list").all(), expected, strict=True):
        for row, (option, share) in zip(bars.locator("li").all(), shares.items(), strict=True):
            name, percent = row.locator("span").all_text_contents()
            assert name == option + " (chosen)" * (share == max(shares.values()))
            assert float(percent.strip("<>%")) == pytest.approx(100 * share, abs=0.11)
            whole, part = (bar.bounding_box()["width"] for bar in row.locator("div").all())
            assert part / whole == pytest.approx(share, abs=0.01)
    expect(answers).to_contain_text("from 0 (Calm) to 2 (Furious)")
    assert page.locator("b").count() == 0
    page.screenshot(path=TARGET / "e2e/questions.png")

    shown = answers.text_content()
    page.reload()
    expect(answers).to_have_text(shown)
    expect(page.get_by_label("Levels")).to_have_value("\n".join(levels))


def test_an_unfinished_question_is_named_and_gets_the_focus(page):
    status, box = page.get_by_role("status"), page.get_by_role("group", name="Question 1")
    for label, typed, said in [
        ("Options", "a\n\n", "Question 1 needs two or more lines"),
        ("Options", "a\nb\n a", 'Question 1 has "a" twice.'),
        ("Wording", " ", "Question 1 needs its wording."),
    ]:
        box.get_by_label(label).fill(typed)
        ask(page)
        expect(status).to_contain_text(said)
        expect(box.get_by_label(label)).to_be_focused()
    for _ in range(2):
        page.get_by_role("button", name="Remove question 1").press("Enter")
    expect(page.get_by_role("button", name="Add a question")).to_be_focused()
    ask(page)
    expect(status).to_have_text("Add a question first.")


def test_a_refusal_is_shown_and_the_generating_settings_do_not_matter(page):
    page.locator("#mode").select_option("Chat")
    page.get_by_label("Temperature").fill("3")
    page.get_by_label("JSON Schema").fill("{")
    page.locator("#mode").select_option("Questions")
    ask(page, "a " * 9000)
    expect(page.locator("#status.failed")).to_contain_text("Tokens")
    expect(page.get_by_role("button", name="Ask")).to_be_visible()


def test_on_a_phone_the_answers_are_in_sight_and_the_controls_fit_a_finger(page):
    page.set_viewport_size(PHONE)
    add_question(page, "Which?", "One of", ["x" * 80, "y"])
    ask(page)
    expect(page.get_by_role("status")).to_contain_text("Done.")
    expect(page.locator(".picked").first).to_be_in_viewport()
    assert page.locator("#sheet").evaluate("sheet => sheet.scrollWidth <= sheet.clientWidth")
    for control in page.locator(":is(button, input, select, textarea):visible").all():
        assert control.bounding_box()["height"] >= 44
    page.screenshot(path=TARGET / "e2e/questions-phone.png")
