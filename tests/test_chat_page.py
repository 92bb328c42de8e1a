"""The engine's real chat page, served by the gateway, in headless Chromium."""

import json
import re
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx2
import psutil
import pytest
from playwright.sync_api import expect

from support.browser import chromium, paused
from support.command import TIGHTFIT, eventually, serving
from support.talk import warnings, words

# The page would fold thinking away, and take some of a stand-in's random tokens for Markdown.
PLAIN_WORDS = {
    "chat_template_kwargs": {"enable_thinking": False},
    "grammar": 'root ::= (" w" [0-9]+)+',
    "ignore_eos": True,
}
# The page drops its stream when it is shown after 3 s without bytes, so its clock is put forward.
SWITCH_TABS = """() => {
    const now = Date.now;
    for (const value of ["hidden", "visible"]) {
        Object.defineProperty(document, "visibilityState", {value, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
        Date.now = () => now() + 60_000;
    }
}"""


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny, "--context", "8k", "-b", "128", "-ub", "128", "--no-conversations") as up:
        yield up


@pytest.fixture(scope="module")
def context(server):
    """One for all tests, so that the page's 9 MB of script are compiled once."""
    with chromium() as browser:
        context = browser.new_context()
        with context.new_page() as first:  # the gateway needs a running engine for its files once
            first.goto(server.url, wait_until="networkidle")
        yield context


@pytest.fixture
def page(context):
    with context.new_page() as opened:
        yield opened


def send(page, server, text, tokens):
    """Type a message, and return the page's request. Its answer has exactly that many tokens."""
    settings = {"customJson": json.dumps(PLAIN_WORDS | {"max_tokens": tokens})}
    page.add_init_script(f"localStorage['LlamaUi.config'] = {json.dumps(json.dumps(settings))}")
    page.goto(server.url)
    page.locator("textarea").fill(text)
    with page.expect_request("**/v1/chat/completions") as sent:
        page.keyboard.press("Enter")
    eventually(lambda: latest(server).get("title") == text[:100])
    return sent.value


def latest(server):
    return next(iter(server.status()["requests"]), {})


def answer(page):
    return page.get_by_role("group", name="Assistant message with actions")


def shown_words(page):
    return re.findall(r"w\d+", answer(page).text_content())


def written_words(server, request):
    kept = server.http.get("/v1/stream", params={"conv_id": request.headers["x-conversation-id"]})
    chunks = [json.loads(line[6:]) for line in kept.text.splitlines() if line.startswith("data: {")]
    deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
    text = "".join(each.get("content") or "" for each in deltas)
    return re.findall(r"w\d+", text)


def expect_whole_answer(page, server, request, tokens):
    """The page's own count is no sign. It is hidden if a reload beat the storing of the model."""
    eventually(lambda: latest(server)["state"] == "done")
    assert latest(server)["output_tokens"] == tokens
    written = written_words(server, request)
    eventually(lambda: shown_words(page) == written != [])
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    assert shown_words(page) == written
    assert page.locator("[role=alertdialog], #tightfit-failure").count() == 0


@pytest.mark.slow
def test_an_answer_survives_a_reload(server, page):
    engine = server.engine
    request = send(page, server, "Reload me.", 300)
    eventually(lambda: (latest(server)["output_tokens"] or 0) > 10)
    with paused(engine):
        expect(answer(page)).to_contain_text(re.compile(r"w\d+ w\d+ "))
        before = shown_words(page)
        page.reload()
        expect(answer(page)).to_contain_text(" ".join(before[:2]))
        assert latest(server)["state"] == "answering"
    expect_whole_answer(page, server, request, 300)
    assert shown_words(page)[: len(before)] == before


@pytest.mark.slow
def test_a_prompt_survives_switches_of_tabs_and_a_reload(server, page):
    engine = server.engine

    def has_begun_after_a_moment():  # left to run, it could finish between two looks
        engine.resume()
        time.sleep(0.02)
        engine.suspend()
        return latest(server)["prompt_tokens_read"]

    with paused(engine):
        request = send(page, server, words(1, 5000), 20)
        eventually(has_begun_after_a_moment, 120)
        expect(answer(page)).to_contain_text("Processing")
        for _ in range(3):  # with no word from the engine in between
            with page.expect_response("**/v1/stream?*") as resumed:
                page.evaluate(SWITCH_TABS)
            assert resumed.value.status == 200
            expect(page.get_by_text("Reconnecting")).to_have_count(0)
        with page.expect_response("**/v1/stream?*"):
            page.reload()
        assert latest(server)["state"] == "reading"
    expect_whole_answer(page, server, request, 20)


@pytest.mark.parametrize("reloads", [False, True])
@pytest.mark.slow
def test_the_stop_button_stops_the_engine(server, page, reloads):
    send(page, server, f"Stop me, {reloads}.", 8000)
    if reloads:
        with paused(server.engine), page.expect_response("**/v1/stream?*"):
            page.reload()
    expect(answer(page)).to_contain_text(re.compile(r"w\d+"))
    page.get_by_role("button", name="Stop", exact=True).click()
    eventually(lambda: latest(server)["state"] == "cancelled")


def test_a_failure_after_a_reload_shows_its_cause(server, page):
    with paused(server.engine):  # so that the prompt is refused only after the reload
        send(page, server, words(2, 9000), 5)
        with page.expect_response("**/v1/stream?*"):
            page.reload()
    eventually(lambda: latest(server)["state"] == "failed")
    expect(page.locator("#tightfit-failure")).to_contain_text(latest(server)["error"])


def test_the_page_leads_to_the_live_page_and_tells_what_deleting_leaves(server, page):
    request = send(page, server, "Delete me.", 5)
    expect_whole_answer(page, server, request, 5)
    assert request.post_data_json["tools"]
    assert "tools" not in warnings(server)

    page.get_by_role("button", name="Delete").first.click()
    expect(page.get_by_role("alertdialog")).to_contain_text("saved on disk stays there")
    page.get_by_role("button", name="Cancel").click()
    asked = []
    page.on("dialog", lambda dialog: (asked.append(dialog.message), dialog.dismiss()))
    page.get_by_role("button", name="Expand navigation").first.click()
    page.get_by_role("complementary").get_by_text("Delete me.").hover()
    page.get_by_role("button", name="More actions", exact=True).click()
    page.get_by_role("menuitem", name="Delete").click()
    assert "saved on disk stays there" in eventually(lambda: page.title() and "".join(asked))

    with page.expect_popup() as opened:
        page.get_by_role("link", name="tightfit: live page").click()
    expect(opened.value.locator("#requests")).to_contain_text("Delete me.")


def test_a_browser_that_has_cached_the_engines_own_page_is_told_of_ours(server):
    assert 'url:"./",revision:"tightfit-' in server.http.get("/sw.js").text


@contextmanager
def starting(port, *models):
    """Start a server on a port that a browser may know already, and do not wait for it."""
    command = [*TIGHTFIT, "serve", *models, "--context", "1k", "--port", str(port)]
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


def test_the_page_waits_for_a_loading_model_and_then_opens(tiny, page, fresh_home):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with starting(port, tiny) as process:

        def loading_engine():
            with suppress(psutil.Error):
                return next((c for c in process.children() if c.num_threads() > 3), None)

        with paused(eventually(loading_engine)):
            assert page.goto(f"http://127.0.0.1:{port}/").status == 503
            expect(page.get_by_role("status")).to_contain_text("The model is loading")
        expect(page.locator("textarea")).to_be_editable()


@pytest.mark.slow
def test_the_page_loads_the_first_of_several_models_even_from_a_cache(tiny, dense, page):
    with serving(tiny, dense, "--context", "1k") as server:
        assert page.goto(server.url).status == 503  # at once, and not after the load
        expect(page.locator("textarea")).to_be_editable()
        assert server.models("loads") == {"tiny": 1, "dense": 0}
        page.evaluate("navigator.serviceWorker.ready.then(() => null)")
        page.goto("about:blank")

    def listens():
        with suppress(httpx2.ConnectError):
            return httpx2.get(f"{server.url}/health", trust_env=False).is_success

    with starting(httpx2.URL(server.url).port, tiny, dense):
        eventually(listens)
        assert page.goto(server.url).from_service_worker
        expect(page.get_by_role("button", name="tiny")).to_be_visible()
