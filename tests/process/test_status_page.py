"""The status page, in Chromium."""

import re

import pytest
from playwright.async_api import async_playwright, expect

from tests.interop.clients import program
from tests.support.wire import PATIENCE_S, eventually, reply, request

MARKUP = "<img/src=x/onerror=alert(1)>"


@pytest.fixture
async def page():
    """Nothing may go wrong in its scripts, break its policy, or be fetched from another host."""
    chromium, faults = program("chromium"), []
    expect.set_options(timeout=PATIENCE_S * 1000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=["--no-proxy-server"])
        page = await browser.new_page(viewport={"width": 1280, "height": 800})
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "net::ERR" in message.text or faults.append(message.text))
        page.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or faults.append(sent.url))
        yield page
        await browser.close()
    assert faults == []


def address(sidecar):
    return f"http://127.0.0.1:{sidecar.admin_port}/"


def answer(sidecar, service, line):
    caller = sidecar.send(request(line))
    service.take().send(reply(b"ok", "Connection: close"))
    assert caller.read_message().status == 200


def answer_late(sidecar, service, *lines, meanwhile=lambda _: None):
    caller = sidecar.send(request(*lines))
    upstream = service.take()
    meanwhile(upstream.request)
    assert caller.read_message().status == 504
    assert caller.is_silent(0.3)
    upstream.send(reply(b"ok", "Connection: close"))
    sidecar.event("late_reply")


async def test_it_draws_latency_against_the_limit_and_refreshes_itself(page, start, service, make_service):
    db, _ = make_service("http")
    db.answer_always(lambda _: reply())
    sidecar = start(f"""
        routes:
          GET /fast: 1m
          GET /slow/*: {{timeout: 1s, name: "{MARKUP}"}}
        outbound: {{listen: 0, dependencies: {{db: {{upstream: '{db.url}', routes: {{GET /rows: 1h}}}}}}}}
    """)
    answer(sidecar, service, "GET /fast")
    await page.goto(address(sidecar))
    rows = page.locator("#routes tbody tr")
    await expect(rows.first).to_contain_text("GET /fast")
    await expect(page.locator("#causes")).to_have_text("None.")

    def call(parent):
        sidecar.call("GET http://db/rows", f"baggage: {parent['baggage']}").read_message()

    answer_late(sidecar, service, f"GET /slow/{MARKUP}", f"X-Request-Id: {MARKUP}", meanwhile=call)
    await expect(rows.first.locator("rect.late")).to_have_count(1)
    await expect(rows.first).to_contain_text(MARKUP)
    await expect(page.locator("#causes")).to_have_text("response_timeout1")
    await expect(page.locator("#recent tbody tr")).to_contain_text(
        [re.compile(r"200 after .*db GET /rows .* 200")]
    )
    assert await page.locator("img").count() == 0

    async def left_of(selector):
        return await page.locator(selector).first.evaluate("shape => shape.getBoundingClientRect().left")

    assert (
        await left_of("#routes rect.answered")
        < await left_of("line.limit")
        < await left_of("#routes rect.late")
    )


async def test_it_shows_the_configs_state_and_a_sidecar_that_has_gone(page, start):
    sidecar = start()
    good = sidecar.config.read_text()
    await page.goto(address(sidecar))
    await expect(page.locator("#config")).to_contain_text("in force")
    sidecar.config.write_text(good + "timeout: 30\n")
    await expect(page.locator("#alerts")).to_contain_text("sidecar.yaml:3: timeout: 30 has no unit")
    sidecar.config.write_text(good + "mode: observe\n")
    await expect(page.locator("#config")).to_contain_text("1 ok, 1 rejectedModeobserve")
    await expect(page.locator("#alerts")).to_be_empty()
    sidecar.stop()
    await expect(page.locator("#alerts")).to_contain_text("not answering")
    await expect(page.locator("#routes tbody tr")).to_have_count(1)


async def test_another_peer_sees_no_path_id_or_mistake(page, start, service):
    sidecar = start("timeout: 50ms")
    answer_late(sidecar, service, "GET /private-path", "X-Request-Id: private-id")
    sidecar.config.write_text("timeout: private-value\n")
    sidecar.event("config_rejected")
    seen = []

    async def as_a_mesh_would(route):
        wire = sidecar.connect(sidecar.admin_port, source="127.0.0.6")
        seen.append(
            wire.send(request(f"GET /{route.request.url.removeprefix(address(sidecar))}")).read_message()
        )
        await route.fulfill(status=seen[-1].status, body=seen[-1].body, content_type=seen[-1]["Content-Type"])

    await page.route("**/*", as_a_mesh_would)
    await page.goto(address(sidecar))
    await expect(page.locator("#no-recent")).to_contain_text("127.0.0.1 and ::1 only")
    await expect(page.locator("#alerts")).to_contain_text("The config was rejected")
    await expect(page.locator("#causes")).to_contain_text("response_timeout")
    assert not [message for message in seen if b"private-" in message.body]


# The least contrast of any visible text with what lies behind it, as WCAG 2 defines it.
LEAST_CONTRAST = """() => {
  const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((v) => v / 255)
    .map((v) => v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4)
    .reduce((sum, v, at) => sum + v * [0.2126, 0.7152, 0.0722][at], 0.05);
  const behind = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : colour;
  };
  const ratios = [...document.querySelectorAll("body *")]
    .filter((node) => node.innerText && node.offsetParent)
    .map((node) => light(getComputedStyle(node).color) / light(behind(node)));
  return [Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio))), light(behind(document.body))];
}"""


async def test_it_is_readable_with_500_routes_in_light_and_dark(page, start, service):
    routes = "".join(f"  GET /r{number}/{'long' * (number % 30)}x: 50ms\n" for number in range(500))
    sidecar = start(f"routes:\n{routes}")
    answer_late(sidecar, service, "GET /r480/x")
    await page.goto(address(sidecar))
    rows = page.locator("#routes tbody tr")
    await expect(rows).to_have_count(20)
    await expect(rows.first).to_contain_text("GET /r480/x")
    for scheme in ("light", "dark"):
        await page.emulate_media(color_scheme=scheme)
        contrast, background = await page.evaluate(LEAST_CONTRAST)
        assert contrast >= 4.5 and (background > 0.5) == (scheme == "light")
    await page.get_by_role("button", name="Show all 501").click()
    await expect(rows).to_have_count(501)
    assert await page.evaluate(
        "[...document.querySelectorAll('.scroll')].every((e) => e.scrollWidth <= e.clientWidth)"
    )
    await page.get_by_label("Filter the routes").fill("get /R123/")
    await expect(rows).to_have_count(1)
    await page.set_viewport_size({"width": 400, "height": 800})
    assert await page.evaluate("document.documentElement.scrollWidth") <= 400


@pytest.mark.parametrize("path", ["/status", "/routes"])
def test_a_long_answer_comes_in_many_pieces(start, path):
    sidecar = start("routes:\n" + "".join(f"  /r{number}: 1s\n" for number in range(5000)))
    wire = sidecar.connect(sidecar.admin_port).send(request(f"GET {path}"))
    wire.read_head()
    assert int(wire.read_until(b"\r\n"), 16) < len(sidecar.admin(path).body) / 4
    assert len(sidecar.admin(path).json["routes"]) == 5001


def test_the_newest_timeouts_can_be_asked_for(start):
    sidecar = start()
    for number in range(3):
        sidecar.ask(f"GET /{number}", "X-Deadline-Ms: 0")
    records = eventually(lambda: sidecar.admin("/requests?timeouts=2").json["requests"])
    assert [record["path"] for record in records] == ["/2", "/1"]
    assert sidecar.admin("/requests?timeouts=-1").status == 400
