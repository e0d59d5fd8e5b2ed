"""Reading the status page: its freshness, its filter, and its layout."""

from pathlib import Path

import pytest
from playwright.async_api import expect

from tests.page.steps import RECENT, ROWS, answer_late, visit
from tests.support.own_network import pass_in_own_network


async def test_it_shows_the_configs_state_and_a_sidecar_that_has_gone(page, start):
    sidecar = start()
    good = sidecar.config.read_text()
    await visit(page, sidecar)
    await expect(page.locator("#config")).to_contain_text("in force")
    sidecar.config.write_text(good + "timeout: 30\n")
    await expect(page.locator("#alerts")).to_contain_text("sidecar.yaml:3: timeout: 30 has no unit")
    sidecar.config.write_text(good + "mode: observe\n")
    await expect(page.locator("#config")).to_contain_text("1 ok, 1 rejectedModeobserve")
    await expect(page.locator("#alerts")).to_be_empty()
    sidecar.stop()
    await expect(page.locator("#freshness")).to_contain_text("not answering")
    await expect(page.locator(ROWS)).to_have_count(1)


async def test_it_never_shows_stale_data_as_live(page, start):
    sidecar = start()
    await page.clock.install()
    await visit(page, sidecar)
    notice, headline = page.locator("#freshness"), page.locator("#now h2")
    await expect(headline).to_have_text("Nothing is failing now")
    with sidecar.paused():
        await page.clock.pause_at(await page.evaluate("Date.now()") / 1000 + 2)
        await page.clock.run_for(5500)
        await expect(notice).to_contain_text("This is not live")
        await expect(headline).to_contain_text("Nothing was failing at")
    await page.clock.resume()
    await expect(notice).to_be_empty()
    await page.get_by_role("button", name="Pause").click()
    await expect(notice).to_contain_text("Paused. This is how it was at")
    sidecar.ask("GET /", "X-Deadline-Ms: 0")
    await page.clock.run_for(10_000)
    await expect(headline).to_contain_text("Nothing was failing at")
    await page.get_by_role("button", name="Resume").click()
    await expect(headline).to_have_text("Failing now")


async def test_the_filter_finds_what_is_shown_and_real_paths_and_outlives_a_reload(page, start):
    sidecar = start("routes: {'GET /orders/{id}': 1s, POST /login: 1s, /stock: {name: shelves}}")
    for number, path in enumerate(["/orders/42", "/elsewhere"]):
        sidecar.ask(f"GET {path}", "X-Deadline-Ms: 0", f"X-Request-Id: ticket-{number}")
    await visit(page, sidecar)
    for typed, routes, timeouts in [
        ("any other", ["any other request"], ["/elsewhere"]),
        ("/orders/42", ["GET /orders/{id}"], ["/orders/42"]),
        ("post /orders/42", ["any other request"], []),
        ("SHELVES", ["/stock"], []),
        ("ticket-0", [], ["/orders/42"]),
        ("expired orders", ["GET /orders/{id}"], ["/orders/42"]),
        ("gin", ["POST /login"], []),
    ]:
        async with page.expect_response(lambda reply, typed=typed: typed[-4:].split("/")[-1] in reply.url):
            await page.get_by_label("Filter the routes").fill(typed)
        for selector, wanted in ((ROWS, routes), (RECENT, timeouts)):
            await expect(page.locator(selector)).to_have_count(len(wanted))
            await expect(page.locator(selector)).to_contain_text(wanted)
    await page.reload()
    await expect(page.get_by_label("Filter the routes")).to_have_value("gin")
    await expect(page.locator(ROWS)).to_have_count(1)


def test_a_peer_that_is_not_local():
    pass_in_own_network(Path(__file__).with_name("remote_peer.py"))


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


# What reaches past the side of the window, or would have to be scrolled.
OVERFLOWING = """() => [...document.querySelectorAll("html, section, td, .case > *")]
  .filter((it) => it.getBoundingClientRect().right > innerWidth || it.scrollWidth > it.clientWidth + 1)
  .map((node) => node.outerHTML.slice(0, 200))"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
async def test_it_is_readable_at_any_width_with_500_routes(page, start, service, scheme):
    routes = "".join(f"  GET /r{number}/{'long' * (number % 30)}x: 50ms\n" for number in range(500))
    sidecar = start(f"routes:\n{routes}")
    answer_late(sidecar, service, f"GET /r479/{'long' * 29}x")
    await page.emulate_media(color_scheme=scheme)
    await visit(page, sidecar)
    await expect(page.locator(ROWS)).to_have_count(20)
    await expect(page.locator(ROWS).first).to_contain_text("GET /r479/")
    contrast, background = await page.evaluate(LEAST_CONTRAST)
    assert contrast >= 4.5 and (background > 0.5) == (scheme == "light")
    for width in (390, 768, 901, 1024, 1920):
        await page.set_viewport_size({"width": width, "height": 800})
        assert await page.evaluate(OVERFLOWING) == []
        assert (await page.locator(ROWS).first.bounding_box())["height"] < 400
    await page.get_by_role("button", name="Show all 501").click()
    await expect(page.locator(ROWS)).to_have_count(501)
