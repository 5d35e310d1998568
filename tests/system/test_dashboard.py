"""The dashboard, in headless Chromium."""

import time
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from rl_client import Client, ExportedPolicy
from rl_server.storage.data_folder import DataFolder
from rl_server.storage.players import Players
from tests.support.browser import CHROMIUM, new_page, sign_in
from tests.support.games import DISCRETE, play, trains_further
from tests.support.prerequisites import require
from tests.support.proxy import HEADERS, total
from tests.support.server import TOKEN

MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=60_000)


@pytest.fixture
def page():
    require(CHROMIUM, "Chromium on the PATH", "on Debian, `apt-get install chromium`")
    faults = []
    with new_page() as page:
        page.on("pageerror", faults.append)
        page.on("console", lambda said: "Content Security" in said.text and faults.append(said.text))
        yield page
    assert faults == []


def test_the_admin_signs_in_watches_and_steers(page, serve, join, tmp_path):
    server = serve(f"data_dir={tmp_path / 'data'}")
    page.goto(f"http://127.0.0.1:{server.port}")
    sign_in(page, Players(DataFolder(server.data_dir)).token("default"))
    expect(page.get_by_role("alert")).to_contain_text("a player's token")
    sign_in(page, f" {TOKEN} ")
    expect(page.get_by_text("No game has joined yet")).to_be_visible()

    client = join(server, policy=MARKUP, name=MARKUP)
    client.episode().end(metrics={MARKUP: 1, "__proto__": 2})
    trains_further(client)
    for place in ("#policies a", "#clients bdi", "#charts h2"):
        expect(page.locator(place, has_text=MARKUP)).to_be_visible()
    expect(page.locator("#charts .card", has_text="Entropy").locator("canvas")).to_be_visible()
    assert page.locator("img").count() == 0

    page.get_by_role("button", name="Pause training").click()
    expect(page.locator("#explanation")).to_have_text("Training is paused.")
    page.get_by_role("button", name="Save a checkpoint").click()
    expect(page.get_by_role("status")).to_contain_text("Saved version")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download ONNX").click()
    assert ExportedPolicy(download.value.path()).action_space == client.action_space
    for typed, answer in (("256", "needs a unit"), ("2 Mbit/s", "The caps hold")):
        page.get_by_label("In all").fill(typed)
        page.get_by_role("button", name="Apply").click()
        expect(page.get_by_role("status")).to_contain_text(answer)
    assert server.get("/api/status")["limits"] == {"max_upload_bps": 2e6, "max_upload_per_client_bps": None}

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    # Another site could make the browser send this, cookie and all.
    assert page.evaluate("fetch('api/checkpoint', {method: 'POST'}).then(answer => answer.status)") == 401

    server.stop()
    expect(page.locator("#offline")).to_contain_text("not current")
    serve(f"data_dir={tmp_path / 'data'}", port=server.port)
    expect(page.locator("#offline")).to_be_hidden()
    page.get_by_role("link", name="API").click()
    expect(page.get_by_role("heading", name="PATCH /api/limits")).to_be_visible()
    page.go_back()
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("The admin's token")).to_be_visible()


def test_the_page_is_cheap_to_load_and_to_leave_open(serve, between, stack, page):
    server = serve("tls.mode=on")
    proxy = between(server)
    link = replace(server.address, token=TOKEN).with_secret()
    spaces = {"observation_space": DISCRETE.observation, "action_space": DISCRETE.action}
    clients = [stack.enter_context(Client(link, **spaces)) for _ in range(8)]
    trains_further(clients[0])
    page.goto(f"https://127.0.0.1:{proxy.port}")
    sign_in(page, TOKEN)
    expect(page.locator("#charts canvas").first).to_be_visible()
    assert total(proxy.down) < 60_000

    # From one poll to a later one, so that each is counted with the rest that follows it.
    marks = []
    for _ in range(4):
        with page.expect_response("**/api/status", timeout=60_000):
            play(clients[0], 300, wait=True)
        marks.append((time.monotonic(), total(proxy.down) + HEADERS * len(proxy.down)))
    (started, before), (ended, after) = marks[0], marks[-1]
    assert 0 < (after - before) / (ended - started) < 1000
