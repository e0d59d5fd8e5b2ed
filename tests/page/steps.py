"""What a test of the page makes happen, and where it looks."""

from tests.support.wire import reply, request

ROWS, RECENT, FAILING = "#routes tbody tr", "#recent tbody tr", "#failing .case"


async def visit(page, sidecar, query=""):
    await page.goto(f"http://127.0.0.1:{sidecar.admin_port}/{query}")


def answer(sidecar, service, line, after_s=0):
    caller = sidecar.send(request(line))
    upstream = service.take()
    assert not after_s or caller.is_silent(after_s)
    upstream.send(reply(b"ok", "Connection: close"))
    assert caller.read_message().status == 200


def answer_late(sidecar, service, *lines, meanwhile=lambda _: None):
    caller = sidecar.send(request(*lines))
    upstream = service.take()
    meanwhile(upstream.request)
    assert caller.read_message().status == 504
    assert caller.is_silent(0.3)
    upstream.send(reply(b"ok", "Connection: close"))
    sidecar.event("late_reply")
