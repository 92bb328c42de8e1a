"""The live page in headless Chromium, and the metrics."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from support.command import serving
from support.native import missing
from support.talk import FROM_DISK, Talk, once_saved, words

NAME = '<img src=x onerror="document.title=1"> & 模型'
SAID = '</td><script>document.title=2</script><b id="bold">hi</b>'


@pytest.fixture(scope="module")
def server(tiny_mtp, tmp_path_factory):
    flags = ("--alias", NAME, "--api-key", "key", "--expert-cache", "1M")
    store = ("--conversations-dir", tmp_path_factory.mktemp("store"))
    with serving(tiny_mtp, *FROM_DISK, *flags, *store) as up:
        up.http.headers["x-api-key"] = "key"
        talk = Talk()
        talk.say(up, words(1, 300))
        Talk().say(up, "Out.")
        up.timings = talk.say(up, SAID)
        once_saved(up, talk)
        yield up


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium")):
        missing("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        expect.set_options(timeout=30_000)
        yield browser.new_page()
        browser.close()


def test_the_page_shows_the_server_and_keeps_text_as_text(server, page):
    fetched, errors = [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(f"{server.url}/tightfit")
    for key, shown in (("wrong", "#refused"), ("key", "#live")):
        page.fill("#key", key)
        page.click("button")
        expect(page.locator(shown)).to_be_visible()

    expect(page.locator("#model")).to_have_text(NAME)
    expect(page.locator("#conversations td").nth(1)).to_have_text(SAID)
    expect(page.locator("#conversations td").nth(2)).to_have_text(NAME)
    latest = page.locator("#requests tr").first
    expect(latest).to_contain_text(SAID)
    expect(latest).to_contain_text(f"{server.timings['cache_n']} from disk")
    expect(latest.locator("td").last).to_contain_text("%")
    expect(page.locator("#tiers")).to_contain_text("Hot experts1.0 MiB")
    page.hover("canvas", position={"x": 5, "y": 5})
    uses = server.status()["pager"]["layers"][0]["uses"][0]
    expect(page.locator("#cell")).to_have_text(f"Layer 0, expert 0: {uses:,} tokens")
    assert page.locator("body img, body script, #bold").count() == 0
    assert page.title() == f"{NAME} · tightfit"

    Talk().say(server, "It is live.", cache_prompt=False)
    expect(latest).to_contain_text("It is live.")
    assert all(url.startswith(f"{server.url}/tightfit") for url in fetched)
    assert errors == []


def test_the_metrics_add_up_the_requests(server):
    assert server.http.get("/metrics", headers={"x-api-key": ""}).status_code == 401
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    values = {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}
    status = server.status()
    requests = status["requests"]
    assert values["tightfit_requests_total", "done", "/v1/chat/completions"] == len(requests)
    assert values["tightfit_first_token_seconds_count",] == len(requests)
    assert values["tightfit_reused_tokens_total",] == sum(r["reused_tokens"] for r in requests)
    assert values["tightfit_restores_total",] == values["tightfit_conversations",] == 1
    assert values["tightfit_pager_misses_total",] == status["pager"]["misses"]
    assert values["tightfit_planned_bytes", "RAM", "expert_cache"] == 2**20
