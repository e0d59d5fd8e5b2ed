"""The page from another address. `test_using.py` runs this in a network of its own."""

from playwright.async_api import expect

from tests.page.steps import FAILING, ROWS, answer_late


async def test_it_sees_the_incident_and_no_path_id_or_mistake(page, start, service):
    sidecar = start("timeout: 50ms", ports=["--listen", "0", "--admin", "192.0.2.1:0"])
    answer_late(sidecar, service, "GET /private-path", "X-Request-Id: private-id")
    sidecar.config.write_text("timeout: private-value\n")
    sidecar.event("config_rejected")
    async with page.expect_response("**/overview*") as overview:
        await page.goto(f"http://192.0.2.1:{sidecar.admin_port}/")
    assert "private-" not in await (await overview.value).text()
    await expect(page.locator(FAILING)).to_contain_text(
        ["response_timeout: the default limit of 50 ms passed"]
    )
    await expect(page.locator("#no-recent")).to_contain_text("127.0.0.1 and ::1 only")
    await expect(page.locator("#alerts")).to_contain_text("The config was rejected")
    await page.get_by_label("Filter the routes").fill("private-id")
    await expect(page.locator(ROWS)).to_have_count(0)
    await expect(page.locator("#recent")).to_be_hidden()
