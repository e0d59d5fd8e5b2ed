"""A page on another origin meets the sidecar's 504, in Chromium."""

import pytest
from aiohttp import web
from playwright.async_api import async_playwright

from tests.interop.clients import program

FETCH = """([url, credentials]) => fetch(url, {credentials}).then(
    async reply => [reply.status, (await reply.json()).cause, reply.headers.has("x-request-id")],
    () => "hidden")"""
READ = [504, "response_timeout", True]


@pytest.mark.parametrize(
    ("origins", "anonymous", "with_cookies"),
    [("[]", "hidden", "hidden"), ("[PAGE]", READ, READ), ("'*'", READ, "hidden")],
)
async def test_cors_origins_let_a_page_read_it(aiohttp_server, start, origins, anonymous, with_cookies):
    async def shop(_):
        return web.Response(text="shop")

    app = web.Application()
    app.router.add_get("/", shop)
    origin, chromium = str((await aiohttp_server(app)).make_url("")), program("chromium")
    sidecar = start(f"timeout: 100ms\ncors_origins: {origins.replace('PAGE', repr(origin))}")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=["--no-proxy-server"])
        page = await browser.new_page()
        await page.goto(origin)
        read = [await page.evaluate(FETCH, [sidecar.url, mode]) for mode in ("omit", "include")]
        await browser.close()
    assert read == [anonymous, with_cookies]
