"""A reply's head that comes a line at a time, as ClickHouse's can. HTTP/2 has no such thing."""

import time

import pytest
import requests

from tests.support.wire import in_background, request

BEGINNING = b"HTTP/1.0 200 OK\r\nConnection: X-Hop\r\nContent-Length: 2\r\nX-Hop: 1\r\nX-First: 1\r\n"
PROGRESS = b"X-ClickHouse-Progress: " + b"7" * 200 + b"\r\n"


@pytest.fixture
def passing(start, service):
    """Returns the sidecar and both ends of a request, once lines of its reply's head are being passed on."""

    def passing(config=""):
        sidecar = start(config)
        caller = sidecar.send(request())
        upstream, began_at = service.take().send(BEGINNING), time.monotonic()
        while caller.is_silent(0.1):
            assert time.monotonic() < began_at + 10
            upstream.send(PROGRESS)
        assert time.monotonic() >= began_at + 1
        assert caller.read_until(PROGRESS) == b"HTTP/1.1 200 OK\r\nX-First: 1\r\n" + PROGRESS
        caller.sync = lambda: caller.read_until(upstream.send(b"X-Mark: 1\r\n") and b"X-Mark: 1\r\n")
        caller.sync()
        return sidecar, caller, upstream

    return passing


def test_its_lines_pass_as_they_come_and_add_up_to_no_502(passing, service):
    _, caller, upstream = passing()
    upstream.send(PROGRESS * 2000)
    assert caller.sync().count(PROGRESS) == 2000
    upstream.send(b"X-Half: ")
    assert caller.is_silent()
    upstream.send(b"1\nX-Hop: 2\r\n\r\no")
    assert caller.read_until(b"\r\n\r\no") == b"Content-Length: 2\r\nX-Half: 1\r\n\r\no"
    upstream.send(b"k")
    assert caller.read(1) == b"k"
    caller.send(request("GET /next"))
    assert service.take().request.lines[0] == "GET /next HTTP/1.1"


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (b"No colon\r\n", "bad_response"),
        (b" folded\r\n", "bad_response"),
        (b"Content-Length: 3\r\n\r\n", "bad_response"),
        (b"X-Long: " + b"x" * 70_000, "bad_response"),
        (None, "connection_lost"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_failure_after_that_is_a_cut(passing, ending, cause):
    sidecar, caller, upstream = passing()
    upstream.send(ending) if ending else upstream.close()
    with pytest.raises(ConnectionResetError):
        caller.read(1)
    assert sidecar.event("failure", cause=cause)["cut"]


def test_a_timeout_is_a_cut_and_the_late_reply_is_still_counted(passing):
    sidecar, caller, upstream = passing("timeout: 3s")
    with pytest.raises(ConnectionResetError):
        caller.read(1)
    upstream.send(b"\r\nok")
    assert sidecar.event("timeout", cause="response_timeout")["cut"]
    assert sidecar.event("late_reply")["status"] == 200


def test_a_client_whose_read_timeout_is_shorter_than_the_query_gets_its_answer(start, service):
    with requests.Session() as session:
        session.trust_env = False
        result = in_background(lambda url: session.get(url, timeout=2.5), start().url)
        upstream = service.take().send(BEGINNING)
        for _ in range(8):
            time.sleep(0.4)
            upstream.send(PROGRESS)
        upstream.send(b"\r\nok")
        assert result.result().text == "ok"
