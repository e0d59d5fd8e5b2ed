import pytest
from playwright.async_api import async_playwright, expect

from tests.interop.clients import program
from tests.support.wire import PATIENCE_S


@pytest.fixture
async def page():
    """Nothing may go wrong in its scripts, break its policy, or be fetched from another host."""
    chromium, faults, hosts = program("chromium"), [], set()
    expect.set_options(timeout=PATIENCE_S * 1000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=["--no-proxy-server"])
        page = await browser.new_page(viewport={"width": 1280, "height": 800})
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "net::ERR" in message.text or faults.append(message.text))
        page.on("request", lambda sent: hosts.add(sent.url.split("/")[2]))
        yield page
        await browser.close()
    assert (faults, len(hosts)) == ([], 1)
