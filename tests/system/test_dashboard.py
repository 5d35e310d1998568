"""The dashboard, in headless Chromium."""

import os
import signal
import time
from dataclasses import replace
from urllib.error import HTTPError

import numpy as np
import pytest
from playwright.sync_api import expect
from websockets.sync.client import connect

from rl_client import Client, ExportedPolicy
from rl_server import config
from rl_server.gateway import tls
from rl_server.storage import policy_file
from rl_server.storage.curves import Curves, Point
from rl_server.storage.data_folder import DataFolder
from rl_server.storage.players import Players
from rl_shared.protocol import keepalive, wire
from rl_shared.protocol.messages import PROTOCOL, Hello, Upload
from rl_shared.rollouts.fragment import encode
from tests.support.browser import CHROMIUM, new_browser, sign_in
from tests.support.games import DISCRETE, fragment, play, trains_further
from tests.support.path_proxy import RECIPES, PathProxy
from tests.support.prerequisites import require
from tests.support.programs import started
from tests.support.proxy import HEADERS, Proxy, total
from tests.support.screens import SCREEN, play_screens
from tests.support.server import TOKEN
from tests.support.waiting import eventually

MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    require(CHROMIUM, "Chromium on the PATH", "on Debian, `apt-get install chromium`")
    with new_browser() as browser:
        yield browser


@pytest.fixture
def page(browser):
    faults, page = [], browser.new_page(ignore_https_errors=True)
    page.on("pageerror", faults.append)
    page.on("console", lambda said: "Content Security" in said.text and faults.append(said.text))
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def visit(page, stack, tmp_path):
    """Signs in over a slow link, with TLS, behind a proxy's path. Returns the link."""

    def visit(server):
        settings = config.load(assignments=[f"data_dir={tmp_path / 'proxy'}", "tls.mode=on"])
        context = tls.identity(settings, "127.0.0.1").context
        proxy = stack.enter_context(PathProxy(server.port, "nginx, location /rl/", context))
        link = stack.enter_context(Proxy(proxy.port, down_bps=1_000_000))
        page.goto(f"https://127.0.0.1:{link.port}/rl/")
        sign_in(page, TOKEN)
        expect(page.locator("#explanation")).to_be_visible()
        return link

    return visit


def row(page, name):
    return page.locator("#clients tr", has_text=name)


def tile(page, label):
    return page.locator("#tiles .card", has=page.get_by_text(label, exact=True))


def stop_the_clock(page):
    """From here on the page polls only when the test moves its clock. The clock must be installed."""
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 1)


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
    expect(page.locator("#score .card", has_text="minutes of play").locator("canvas")).to_be_visible()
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


def test_a_frozen_game_is_silent_and_then_lost_and_a_phone_shows_which(
    page, visit, serve, stack, monkeypatch
):
    monkeypatch.setattr(keepalive, "TICK_S", 0.25)
    monkeypatch.setattr(keepalive, "DEAD_TICKS", 10_000)
    server = serve()
    link = replace(server.address, token=TOKEN).with_secret()
    game = stack.enter_context(
        started("rl-client", "play", "CartPole-v1", "--server", link, "--name", "attic")
    )
    eventually(lambda: server.get("/api/status")["clients"] and server.policy()["version"] > 2)
    os.kill(game.pid, signal.SIGSTOP)
    page.set_viewport_size({"width": 360, "height": 700})
    visit(server)
    expect(row(page, "attic")).to_contain_text("silent")
    expect(page.locator("#explanation")).to_contain_text("'attic': It has been silent")
    assert server.policy()["limited_by"] == "steps"
    for cell in row(page, "attic").locator("th, td").all():
        box = cell.bounding_box()
        assert 0 < box["x"] < box["x"] + box["width"] < 360

    monkeypatch.setattr(keepalive, "DEAD_TICKS", 1)
    expect(row(page, "attic")).to_contain_text("It was dropped after being silent")
    assert server.get("/api/status")["clients"] == []
    page.get_by_role("button", name="Forget the lost clients").click()
    expect(row(page, "attic")).to_have_count(0)


def test_a_row_names_a_low_upload_cap(page, visit, serve, join):
    server = serve()
    free, capped = join(server, name="a free one"), join(server, name="capped", max_upload="8kbit")
    visit(server)
    eventually(lambda: play(free, 10) or play(capped, 200) or server.client("capped")["trouble"])
    expect(page.locator("#clients tr").first).to_contain_text("Its upload cap holds its steps back")
    expect(row(page, "a free one")).to_contain_text("Connected")


def test_the_reason_is_given_when_every_step_is_rejected(page, visit, serve, join, stack):
    server = serve()
    join(server).close()
    game = stack.enter_context(connect(server.url, proxy=None, max_queue=None))
    game.send(wire.encode(Hello(PROTOCOL, TOKEN, bytes(16), "broken")))
    game.send(wire.encode(Upload(1, 0, encode([fragment(rewards=np.full(4, np.nan, np.float32))], DISCRETE))))
    visit(server)
    for place in (page.locator("#explanation"), row(page, "broken")):
        expect(place).to_contain_text("rejects 100% of its steps: a reward is not finite")
    expect(page.locator("#explanation")).not_to_contain_text("more or faster games")


def test_the_best_score_and_its_download_outlive_a_restart(page, visit, serve, join, tmp_path):
    settings = f"data_dir={tmp_path / 'data'}", "evaluation.episodes=1"
    with serve(*settings) as server, join(server) as client:
        episode = client.episode(explore=False)
        episode.act([0, 0, 0, 0])
        episode.reward(12_345.5)
        episode.end()
        best = eventually(lambda: server.policy()["best"])
    visit(server := serve(*settings))
    assert (
        server.policy()["best"]
        == best
        == {"version": 0, "return_mean": 12_345.5, "episodes": 1, "rating": None}
    )
    expect(tile(page, "Evaluation")).to_contain_text("best 12,345.5")
    scores = {}
    for label in ("Download ONNX", "Download the best"):
        with page.expect_download() as download:
            page.get_by_role("link", name=label).click()
        manifest = policy_file.read(download.value.path()).manifest
        scores[download.value.suggested_filename] = manifest.evaluation_return
    name = DataFolder(server.data_dir).policy("default").best.parent.name
    assert scores == {f"{name}.onnx": None, f"{name}-best.onnx": 12_345.5}


def test_a_cookie_is_refused_after_signing_out_and_after_a_restart(page, visit, serve, join, tmp_path):
    def answer():
        try:
            return server.open("/api/status", token=None, Cookie="{name}={value}".format(**cookie)).status
        except HTTPError as error:
            return error.code

    join(server := serve(f"data_dir={tmp_path / 'data'}")).close()
    visit(server)
    (cookie,) = page.context.cookies()
    assert answer() == 200
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("The admin's token")).to_be_visible()
    assert answer() == 401
    server.stop()
    server = serve(f"data_dir={tmp_path / 'data'}", port=server.port)
    assert answer() == 401
    sign_in(page, TOKEN)
    expect(page.locator("#explanation")).to_be_visible()


@pytest.mark.parametrize("padding", [0, 50_000], ids=["small status", "large status"])
def test_a_frozen_server_is_marked_within_ten_seconds_and_a_live_one_never(page, visit, serve, join, padding):
    def padded(route):
        route.fulfill(json=server.get("/api/status") | {"padding": "x" * padding})

    join(server := serve()).close()
    page.clock.install()
    link = visit(server)
    if padding:  # The next poll is then over a minute away.
        with page.expect_response("**/api/status"):
            page.route("**/api/status", padded, times=1)
        for _ in range(3):
            with page.expect_response("**/api/ping"):
                page.clock.run_for(3500)
            assert page.locator("#offline").is_hidden()
    link.stall()
    stop_the_clock(page)
    page.clock.run_for(9000)
    assert "not current" in page.locator("#offline").inner_text()
    link.resume()
    page.clock.resume()
    expect(page.locator("#offline")).to_be_hidden()


def test_changing_one_cap_leaves_the_other(page, visit, serve, join):
    def apply(label, text):
        page.get_by_label(label).fill(text)
        with page.expect_response("**/api/limits"):
            page.get_by_role("button", name="Apply").click()
        return list(server.get("/api/status")["limits"].values())

    join(server := serve("max_upload=9Mbit", "max_upload_per_client=1234567bit")).close()
    page.clock.install()
    visit(server)
    assert apply("In all", "8 Mbit") == [8e6, 1_234_567]
    assert apply("To each client", "None") == [8e6, None]
    # A cap that the page has not heard of yet.
    expect(page.get_by_label("To each client")).to_have_value("")
    expect(page.get_by_role("button", name="Apply")).to_be_enabled()
    stop_the_clock(page)
    server.patch("/api/limits", {"max_upload_per_client": "2Mbit"})
    assert apply("In all", "") == [None, 2e6]
    expect(page.get_by_label("To each client")).to_have_value("2000 kbit/s")


def test_another_policys_curves_never_stay_and_the_focus_does(page, visit, serve, join):
    server = serve()
    for name, mean in (("first", 1234.5), ("second", -7)):
        join(server, policy=name).close()
        Curves(DataFolder(server.data_dir).policy(name).curves).add(Point(0, {"return_mean": mean}))
    link, charts = visit(server), page.locator("#charts")
    expect(charts).to_contain_text("1,234.5")
    link.stall()
    page.get_by_role("link", name="second").press("Enter")
    expect(charts).to_be_empty(timeout=10_000)
    link.resume()
    expect(charts).to_contain_text("-7")

    client = join(server, policy="second", name="idle")
    expect(row(page, "idle").locator("[data-label='Steps/s']")).to_have_class("warn")
    expect(page.get_by_role("link", name="second")).to_be_focused()
    page.get_by_role("button", name="Pause training").press("Enter")
    expect(page.get_by_role("button", name="Resume training")).to_be_enabled()
    expect(page.get_by_role("button", name="Resume training")).to_be_focused()
    expect(row(page, "idle").locator("[data-label='Steps/s']")).to_have_text("0")
    assert (row(page, "idle").locator(".warn").count(), client.status().connected) == (0, True)


def test_the_page_opens_at_a_proxys_path_without_its_final_slash(page, serve, stack):
    server = serve()
    # The one recipe that is left out never passes that request on.
    for recipe in RECIPES.keys() - {"Caddy, handle_path /rl/*"}:
        address = f"http://127.0.0.1:{stack.enter_context(PathProxy(server.port, recipe)).port}/rl"
        page.context.clear_cookies()
        page.goto(address)
        page.wait_for_url(f"{address}/")
        sign_in(page, TOKEN)
        expect(page.get_by_text("No game has joined yet")).to_be_visible()
        page.goto(f"{address}#policy=a")
        expect(page.get_by_text("No game has joined yet")).to_be_visible()
        assert page.url == f"{address}/#policy=a"


def test_an_episode_plays_in_its_true_colours_and_costs_nothing_until_asked_for(serve, join, page, visit):
    server, asked = serve("model.image_size=48"), []
    client = join(server, SCREEN)
    for reward in 1, 3, 2:
        play_screens(client, 14, reward)
    eventually(lambda: server.policy()["steps_stored"] == 42)
    page.on("request", lambda request: "episode" in request.url and asked.append(request.url))
    visit(server)
    expect(page.locator("#clients [data-label=Frames]")).to_have_text("exact")
    assert asked == []

    page.get_by_role("button", name="The best").click()
    expect(page.locator("#episode-title")).to_have_text("Return 42 in 14 steps")
    expect(page.locator("#episode-figures dd").first).to_have_text("13")
    expect(page.locator("#episode-play")).to_have_text("Play")
    expect(page.locator("#episode-charts h2")).to_have_text(["Reward", "Critic's value", "action"])
    pixel = "(canvas, x) => [...canvas.getContext('2d').getImageData(x, 18, 1, 1).data]"
    left, right = (page.locator("#episode-frames canvas").evaluate(pixel, x) for x in (0, 47))
    assert min(left[0], right[2]) > 200 > 60 > max(left[2], right[0])

    page.locator("#episode-step").fill("4")
    expect(page.locator("#episode-figures dd").first).to_have_text("4")
    page.get_by_role("button", name="Close").click()
    expect(page.locator("#episode")).to_be_hidden()


def test_a_policy_is_managed_and_its_league_and_lessons_are_drawn(serve, join, visit, page):
    lessons = f"[{{return_mean = 99}}, {{parameters = {{'{MARKUP}' = {{min = 1, max = 2}}}}}}]"
    server = serve(f"curriculum={lessons}", "train.batch_size=20")
    client = join(server)
    while not server.policy()["rating"]:
        client.wait_for_learner()
        for episode in (me := client.episode(), me.opponent()):
            episode.act(np.zeros(4))
            episode.end()
    server.patch("/api/training", {"paused": True})
    visit(server)
    expect(page.locator("#league-members")).to_contain_text("version 0 (best)")

    def manage(button, field=None, text=None):
        page.get_by_role("button", name="Manage").click()
        if field:
            page.locator("#manager").get_by_label(field).fill(text)
        page.locator("#manager").get_by_role("button", name=button).click()

    page.evaluate(
        "window.drawn = new Set(); CanvasRenderingContext2D.prototype.fillText = (x) => drawn.add(x); 0"
    )
    manage("Go to it", "Lesson", "2")
    expect(page.locator("#tiles")).to_contain_text(f"2 of 2{MARKUP} 1 to 2")
    eventually(lambda: page.evaluate("drawn.has('L2')"))
    manage("Fork", "New name", MARKUP)
    expect(page.locator("#forks")).to_contain_text(f"{MARKUP}, from default")

    manage("Reset")  # The question is dismissed.
    page.locator("#manager").get_by_role("button", name="Close").click()
    assert server.policy()["version"] > 0
    page.on("dialog", lambda question: question.accept())
    manage("Roll back", "Version", "999")
    expect(page.locator("#manager-error")).to_contain_text("does not have version 999")
    page.keyboard.press("Escape")
    manage("Roll back", "Version", "best")
    expect(page.locator("#notice")).to_contain_text("with the weights of version 0")
    manage("Reset")
    expect(page.locator("#league")).to_be_hidden()
    manage("Delete")
    expect(page.locator("#empty")).to_be_visible()
    page.locator("#forks button").click()
    expect(page.locator("#forks")).to_be_hidden()
