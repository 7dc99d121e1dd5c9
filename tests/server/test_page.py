"""The page, in a browser."""

import dataclasses
import shutil

import pytest

from tests.server.harness import run_plainly, wait_until
from tests.support.scripted import chat_checkpoint

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium") or pytest.skip("needs chromium"))


@pytest.fixture
def visit(browser):
    from playwright.sync_api import expect

    def visit(api, width=700, height=420):
        credentials, size = {"username": "", "password": "sesame"}, {"width": width, "height": height}
        page = browser.new_page(
            http_credentials=credentials, viewport=size, permissions=["clipboard-read", "clipboard-write"]
        )
        page.requested = []
        page.on("request", lambda request: page.requested.append(request))
        page.on("pageerror", faults.append)
        page.goto(api.url)
        page.api, page.expect = api, lambda selector: expect(page.locator(selector))
        page.expect("#limit").to_contain_text("up to")
        return page

    faults = []
    yield visit
    for context in browser.contexts:
        context.close()
    assert not faults


@pytest.fixture
def page(serve, visit):
    run_plainly(api := serve(key="sesame"))
    return visit(api)


def script(page, text, end=True):
    model = page.api.model
    token_ids = [*model.tokenizer.encode(text), *model.token_rules.ends[:end]]

    def spell(segments, logits):
        if len(logits):
            logits[:, token_ids.pop(0)] = 1e4
        return logits

    page.api.steps.tamper = spell


def say(page, text, answer):
    script(page, answer)
    send(page, text)
    page.expect("#status").to_contain_text("first after")
    page.expect("#stop").to_have_attribute("aria-disabled", "true")


def last_body(page):
    return next(each for each in reversed(page.requested) if each.url.endswith("completions")).post_data_json


def send(page, text):
    page.fill("#text", text)
    page.keyboard.press("Enter")


def test_model_text_is_shown_as_text(page):
    script(page, markup := "<img src=x onerror=alert(1)><b>bold</b>")
    send(page, "Hello")
    page.expect(".answer").to_have_text(markup)
    page.expect("#status").to_contain_text("tokens/s")
    assert page.locator("#log img, #log b").count() == 0
    assert all(request.url.startswith(page.api.url) for request in page.requested)


def test_one_token_is_not_plural(page):
    script(page, "")
    send(page, "Hello")
    page.expect("#status").to_contain_text("1 token ·")


def test_while_text_streams_the_reader_can_scroll_and_stop(page):
    steps, place = page.api.steps, page.locator("#stop").bounding_box()
    script(page, "x\n" * 100)
    steps.hold()
    send(page, "Hello")
    steps.allow(80)
    page.expect("#status").to_contain_text("80 tokens")
    assert page.evaluate("log.scrollTop") > 0
    page.evaluate("log.scrollTop = 0")
    steps.allow(20)
    page.expect("#status").to_contain_text("100 tokens")
    assert page.evaluate("log.scrollTop") == 0 and page.locator("#stop").bounding_box() == place
    page.fill("#text", "a draft")
    page.mouse.dblclick(place["x"] + 5, place["y"] + 5, delay=50)
    page.expect("#status").to_have_text("Stopped.")
    page.expect("#text").to_have_value("a draft")
    page.expect("#text").to_be_focused()
    assert page.locator(".user").count() == 1


def test_a_conversation_that_outgrows_the_limit_can_start_again(page):
    script(page, "y" * 200)
    send(page, "x" * 200)
    page.expect("#status").to_contain_text("server's limit of 320 tokens in all")
    send(page, "And then?")
    page.expect("#status").to_have_text("This conversation has outgrown the server's limit of 320 tokens.")
    page.click("#restart")
    page.expect("#text").to_have_value("And then?")
    script(page, "Well")
    page.click("#send")
    page.expect(".answer").to_have_text("Well")
    page.click("#clear")
    send(page, "x" * 400)
    page.expect("#status").to_contain_text("Shorten it")
    page.expect("#restart").to_be_hidden()


def test_a_wrong_key_and_a_lost_connection_are_explained(page):
    page.route("**/completions", lambda route: route.continue_(headers={"Authorization": "Bearer no"}), times=1)
    send(page, "Hello")
    page.expect("#status").to_contain_text("give the key as the password")
    page.api.server.should_exit = True
    wait_until(lambda: page.api.listener.fileno() < 0)
    page.click("#send")
    page.expect("#status").to_contain_text("connection to the server was lost")
    page.expect("#text").to_have_value("Hello")


def test_a_reload_keeps_the_conversation_the_draft_and_the_settings(page):
    page.click("#settings summary"), page.fill("#temperature", "0.25")
    say(page, "Hello", "Well")
    page.api.steps.hold()
    send(page, "Unanswered")
    page.fill("#text", "a draft")
    page.reload()
    page.expect("#text").to_have_value("Unanswered\n\na draft")
    page.expect(".answer").to_have_text("Well")
    wait_until(lambda: page.api.service.requests.total == 0)
    page.api.steps.release()
    wait_until(page.api.is_idle)
    say(page, "Again", "Yes")
    body = last_body(page)
    assert body["temperature"] == 0.25 and [each["content"] for each in body["messages"]] == ["Hello", "Well", "Again"]


def test_clear_can_be_undone(page):
    say(page, "Hello", "Well")
    page.click("#clear"), page.click("#clear"), page.reload()
    page.expect(".user").to_have_count(0)
    page.click("#undo")
    page.expect(".answer").to_have_text("Well")
    page.expect("#undo").to_be_hidden()


@pytest.mark.parametrize("ending", ["#stop", "#clear", "refused"])
def test_a_message_with_no_answer_is_kept_beside_a_new_draft(page, ending):
    routes = []
    page.route("**/completions", lambda route: routes.append(route))
    send(page, "Hello")
    page.fill("#text", "a draft")
    while not routes:
        page.wait_for_timeout(20)
    routes[0].fulfill(status=429, json={"error": {"message": "Full"}}) if ending == "refused" else page.click(ending)
    page.expect("#text").to_have_value("Hello\n\na draft")
    page.expect(".user").to_have_count(0)


def test_one_long_message_is_blamed_itself_by_the_limit_as_it_is_now(page):
    say(page, "Hello", "Well")
    page.api.model.capacity = dataclasses.replace(page.api.model.capacity, sequence_length=100)
    send(page, "x" * 150)
    page.expect("#status").to_have_text("This message is past the server's limit of 100 tokens. Shorten it.")
    page.expect("#limit").to_contain_text("100")
    page.expect("#restart").to_be_hidden()


def test_code_is_set_apart_and_can_be_copied(page):
    code = "if a < b:\n    ```\n    go()"
    say(page, "Hello", f"So:\n````py\n{code}\n````\nDone ``` here")
    page.click(".code button")
    assert page.evaluate("navigator.clipboard.readText()") == page.text_content("pre") == code
    assert page.locator(".answer > div:not(.code)").all_text_contents() == ["So:", "Done ``` here"]


def test_reasoning_shows_as_it_comes_and_a_screen_reader_hears_only_the_answer(serve, visit, tmp_path):
    run_plainly(api := serve(chat_checkpoint(tmp_path)))
    script(page := visit(api), "<think>xxxx</think>Well")
    page.evaluate(
        "heard = []; new MutationObserver(() => heard.push(spoken.textContent)).observe(spoken, {childList: true})"
    )
    api.steps.hold()
    send(page, "Hello")
    api.steps.allow(4)
    page.expect(".thought summary").to_have_text("Reasoning…")
    page.expect(".thought summary").to_be_visible()
    api.steps.release()
    page.expect("#spoken").to_have_text("Well")
    assert page.evaluate("heard") == ["Reading the prompt…", "Well"] and page.text_content(".thought div") == "xxxx"
    assert page.locator("[role=status], [aria-live], [role=log]").count() == 1


def test_continuations_have_a_log_of_their_own_and_an_empty_one_says_so(page):
    say(page, "Hello", "Well")
    page.click("#settings summary"), page.select_option("#mode", "text")
    say(page, "Once", "")
    page.expect(".user").to_have_text("Once")
    page.expect(".assistant").to_contain_text("The model wrote no text.")
    page.select_option("#mode", "chat")
    page.expect(".user").to_have_text("Hello")


def test_on_a_phone_the_conversation_has_most_of_the_room(serve, visit):
    page = visit(serve(), 360, 560)
    assert page.locator("#log").bounding_box()["height"] > 280
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_wrong_password_gets_a_sentence(serve, browser):
    page = browser.new_page(http_credentials={"username": "", "password": "no"})
    page.goto(serve(key="sesame").url)
    assert page.inner_text("body").startswith("The API key is missing or wrong. Reload this page")
    page.close()


def test_a_model_can_be_chosen(serve, visit, tiny):
    page = visit(serve([f"one={tiny('llama').folder}", f"two={tiny('qwen2').folder}"]))
    page.select_option("#model", "two")
    page.expect("#limit").to_contain_text("up to")
    page.reload()
    page.expect("#limit").to_contain_text("up to")
    send(page, "Hello")
    page.expect("#status").to_contain_text("first after")
    assert last_body(page)["model"] == "two"
