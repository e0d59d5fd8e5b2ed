"""The status page in Chromium, through incidents that really happen."""

import re

from playwright.async_api import expect

from tests.page.steps import FAILING, RECENT, ROWS, answer, answer_late, visit
from tests.support.wire import PATIENCE_S, eventually, reply, request

MARKUP = "<img/src=x/onerror=alert(1)>"
RED = "main .failing"


async def left_of(page, selector):
    return await page.locator(selector).first.evaluate("shape => shape.getBoundingClientRect().left")


async def test_the_route_that_fails_now_comes_first_until_it_has_recovered(page, start, service):
    """Its share of failures since the start is the least of all that have had any."""
    sidecar = start("routes:\n" + "".join(f"  GET /r{number}: 1m\n" for number in range(200)))
    service.answer_always(lambda sent: reply(status="500 Oops" if sent.all("X-Fail") else "200 OK"))
    wire = sidecar.connect()
    for number in [*range(200), *[7] * 500]:
        assert wire.send(request(f"GET /r{number}")).read_message().status == 200
    await visit(page, sidecar)
    await expect(page.locator("#now")).to_have_text("Nothing is failing now")

    for _ in range(5):
        wire.send(request("GET /r7", "X-Fail: yes")).read_message()
    await expect(page.locator(FAILING)).to_have_text(
        [re.compile(r"GET /r7100% failed5 of the last 5.*5 . 500: the upstream's own answer")]
    )
    await expect(page.locator(ROWS).first.locator(".failing")).to_have_text("5 (0.99%)")

    for _ in range(10):
        wire.send(request("GET /r7")).read_message()
    await expect(page.locator("#now h2")).to_have_text(
        "Nothing is failing now", timeout=(10 + PATIENCE_S) * 1000
    )
    await expect(page.locator(ROWS).first).to_contain_text("5 (0.97%), none now")
    await expect(page.locator(RED)).to_have_count(0)


async def test_a_stopped_service_is_one_entry_however_many_routes_it_has(page, start, service):
    sidecar = start("routes:\n" + "".join(f"  /r{number}: 1m\n" for number in range(12)))
    service.close()
    assert {sidecar.ask(f"GET /r{number}").status for number in range(12)} == {503}
    await visit(page, sidecar)
    await expect(page.locator("article.is-failing")).to_contain_text(["And 7 more routes"])
    await expect(page.locator(FAILING)).to_contain_text(
        ["connection_refused: the upstream is not accepting"] * 5
    )
    await expect(page.locator("[data-chart=inbound] .legend")).to_contain_text("12 other failures")


async def test_it_names_the_dependency_and_keeps_users_text_as_text(page, start, service, make_service):
    (db, _), (mail, _) = make_service("http"), make_service("http")
    sidecar = start(f"""
        routes:
          GET /fast: 1m
          GET /slow/*: {{timeout: 1s, name: "{MARKUP}"}}
        outbound:
          listen: 0
          dependencies:
            db: {{upstream: '{db.url}', routes: {{GET /rows: 50ms}}}}
            mail: {{upstream: '{mail.url}'}}
    """)
    answer(sidecar, service, "GET /fast")

    def call(parent):
        sidecar.call("GET http://db/rows", f"baggage: {parent['baggage']}").read_message()

    answer_late(sidecar, service, f"GET /slow/{MARKUP}", f"X-Request-Id: {MARKUP}", meanwhile=call)
    await visit(page, sidecar)
    await expect(page.locator("#failing h3")).to_have_text(["Requests to this service", "Calls to db"])
    await expect(page.locator(FAILING)).to_contain_text(
        ["limit of 1 s passed.The time went to db GET /rows: response_timeout", "limit of 50 ms passed"]
    )
    await expect(page.locator(FAILING).first).to_contain_text(MARKUP)
    await expect(page.locator(RECENT).last).to_contain_text(re.compile(r"200 after .*db GET /rows"))
    await expect(page.locator("#linked")).to_have_text("100% of calls were linked to a request.")
    await expect(page.locator("#uncalled")).to_contain_text("No call to mail has come")
    await expect(page.locator("[data-chart=inbound] .legend")).to_contain_text("1 served1 timed out")
    await expect(page.locator("[data-chart=inbound] path.late-line")).to_have_count(1)
    assert await page.locator("img").count() == 0
    lefts = [await left_of(page, f"#routes {each}") for each in ("rect.served", "line.limit", "rect.late")]
    assert lefts == sorted(lefts)


async def test_it_says_how_to_link_calls_when_none_is(page, start, service):
    service.answer_always(lambda _: reply())
    sidecar = start("outbound: {listen: 0}")
    sidecar.call(f"GET {service.url}/").read_message()
    await visit(page, sidecar)
    await expect(page.locator("#linked")).to_contain_text(re.compile("^0% of calls.*copy the baggage header"))


async def test_overload_shows_with_the_limit_and_the_queue(page, start, service):
    sidecar = start("concurrency: 1\nroutes: {/brief: 100ms}")
    sidecar.send(request("GET /"))
    service.take()
    for _ in range(3):
        sidecar.send(request("GET /"))
    assert sidecar.ask("GET /brief").status == 503
    await visit(page, sidecar)
    await expect(page.locator(FAILING)).to_contain_text(["shed: the upstream had no room in time"])
    load = page.locator("[data-chart='load orders']")
    await expect(load.locator(".legend")).to_have_text("1 at work3 queued1 concurrency limit")
    for shape in (load.locator("rect.queued"), load.locator("path.limit-line"), page.locator("rect.shed")):
        await expect(shape.first).to_be_attached()


async def test_an_observed_timeout_does_not_look_like_a_504(page, start, service):
    sidecar = start("timeout: 50ms\nmode: observe")
    answer(sidecar, service, "GET /", after_s=0.3)
    await visit(page, sidecar)
    await expect(page.locator(FAILING)).to_contain_text([re.compile("would have timed out.*nothing was cut")])
    await expect(page.locator(RECENT)).to_contain_text(["nothing was cut"])
    await expect(page.locator("[data-chart=inbound]")).to_contain_text(
        re.compile("1 served0 timed out.*1 passed a limit that is only observed")
    )
    await expect(page.locator(RED)).to_have_count(0)


async def test_routes_with_one_name_stay_apart_and_it_says_whose_limit_passed(page, start, service):
    sidecar = start("routes: {/a: {name: both, timeout: 50ms}, /b: {name: both, timeout: 1m}}")
    sidecar.ask("GET /a")
    sidecar.ask("GET /b", "X-Deadline-Ms: 70")
    await visit(page, sidecar)
    for key, limit, whose in (
        ("/a", "50 ms", "the route's limit of 50"),
        ("/b", "1 min", "the caller's deadline of 70"),
    ):
        await expect(page.locator(FAILING, has_text=f"both{key}")).to_contain_text(whose)
        await expect(page.locator(ROWS, has_text=f"both{key}").locator("[data-label=Limit]")).to_have_text(
            limit
        )


async def test_a_percentile_lies_among_what_was_measured(page, start, service):
    """The bucket from 1.5 s to 1.75 s holds the limit, and its middle is past it."""
    sidecar = start("timeout: 1620ms\nmode: observe")
    answer(sidecar, service, "GET /", after_s=1.5)
    took_s = eventually(lambda: sidecar.metric("request_duration_seconds_sum"))
    await visit(page, sidecar)
    shown = await page.locator("[data-label=p50]").inner_text()
    assert abs(float(shown.removesuffix(" s")) - took_s) < 0.006
    assert (await left_of(page, "#routes td rect:not(.beyond)") < await left_of(page, "line.limit")) == (
        took_s < 1.62
    )


async def test_a_new_config_changes_nothing_that_has_happened(page, start, service):
    sidecar = start("routes: {/kept: 1m, /gone: 1m}")
    answer(sidecar, service, "GET /kept", after_s=0.05)
    answer(sidecar, service, "GET /gone")
    sidecar.config.write_text(
        sidecar.config.read_text().replace("1m, /gone: 1m", "{timeout: 10ms, name: new}")
    )
    sidecar.event("config_reloaded")
    await visit(page, sidecar)
    for button in ("Last 5 minutes", "Since the start"):
        await page.get_by_role("button", name=button).click()
        await expect(page.get_by_role("button", name=button)).to_have_attribute("aria-pressed", "true")
        await expect(page.locator("[data-chart=inbound] .legend")).to_contain_text("2 served0 timed out")
        await expect(page.locator(ROWS, has_text="new/kept").locator("rect.served")).to_have_count(1)
    await expect(page.locator(f"#routes rect.late, {RED}")).to_have_count(0)
    assert page.url.endswith("?since=start")
