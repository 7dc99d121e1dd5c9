"""The page, in a browser."""

import shutil

import pytest

from tests.server.harness import run_plainly, wait_until

pytestmark = pytest.mark.full


@pytest.fixture
def page(serve):
    from playwright.sync_api import expect, sync_playwright

    api = serve(key="sesame")
    run_plainly(api)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium") or pytest.skip("needs chromium"))
        page = browser.new_page(
            http_credentials={"username": "", "password": "sesame"}, viewport={"width": 700, "height": 420}
        )
        page.requested = []
        page.on("request", lambda request: page.requested.append(request.url))
        page.goto(api.url)
        page.api, page.expect = api, lambda selector: expect(page.locator(selector))
        page.expect("#model").to_contain_text("tiny")
        yield page


def script(page, text, end=True):
    model = page.api.service.model
    token_ids = [*model.tokenizer.encode(text), *model.end_token_ids[:end]]

    def spell(segments, logits):
        if len(logits):
            logits[:, token_ids.pop(0)] = 1e4
        return logits

    page.api.steps.tamper = spell


def send(page, text):
    page.fill("#text", text)
    page.keyboard.press("Enter")


def test_model_text_is_shown_as_text(page):
    script(page, markup := "<img src=x onerror=alert(1)><b>bold</b>")
    send(page, "Hello")
    page.expect(".assistant").to_have_text(markup)
    page.expect("#status").to_contain_text("tokens/s")
    assert page.locator("#log img, #log b").count() == 0
    assert all(url.startswith(page.api.url) for url in page.requested)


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
    page.fill("#temperature", "9"), page.fill("#text", "a draft")
    page.mouse.dblclick(place["x"] + 5, place["y"] + 5, delay=50)
    page.expect("#status").to_have_text("Stopped.")
    page.expect("#text").to_have_value("a draft")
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
    page.expect(".assistant").to_have_text("Well")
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
