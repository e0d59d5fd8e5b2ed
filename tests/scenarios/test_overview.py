"""Every kind of failure reaches the status page's document, once."""

import pytest

from tests.support.wire import eventually


def time_out(scene):
    call, received = scene.send(fields={"x-deadline-ms": 200})
    call.result()
    received.answer()
    scene.sidecar.event("late_reply")


def shed(scene):
    scene.send()
    scene.caller.request(fields={"x-deadline-ms": 100}).result()


def refuse(scene):
    scene.upstream.stop_listening()
    scene.caller.request().result()


def answering(status):
    def answer(scene):
        call, received = scene.send()
        received.answer(status=status)
        call.result()

    return answer


@pytest.mark.parametrize(
    ("incident", "causes", "totals"),
    [
        (time_out, [("response_timeout", "caller")], {"timed_out": 1, "late": 1}),
        (shed, [("shed", "")], {"shed": 1}),
        (refuse, [("connection_refused", "")], {"failed": 1}),
        (answering(502), [("502", "")], {"failed": 1}),
        (answering(504), [("inner_timeout", "")], {"timed_out": 1}),
        (answering(404), [], {"served": 1}),
    ],
)
def test_it_is_counted_and_named(scene, incident, causes, totals):
    incident(scene.begin("concurrency: 1"))
    for query in ("", "?since=start"):
        overview = eventually(
            lambda query=query: (
                (found := scene.sidecar.admin(f"/overview{query}").json)["routes"][0]["requests"] and found
            )
        )
        counted = {name: count for name, count in overview["history"]["totals"].items() if count}
        assert counted == {f"inbound.{fate}": count for fate, count in totals.items()}
        failing = [route for upstream in overview["failing"]["upstreams"] for route in upstream["routes"]]
        for routes in (failing, overview["routes"]):
            troubles = [trouble for route in routes for trouble in route["troubles"]]
            assert [(each["cause"], each["limit_source"]) for each in troubles] == causes
            assert all(each["count"] == 1 for each in troubles)
