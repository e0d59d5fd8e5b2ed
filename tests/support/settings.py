"""Settings and lanes from config text, with no file and no process."""

from textwrap import dedent

from sidecar.config.source import Source
from sidecar.core.lane import Lane, Pulse
from sidecar.core.watches import Watches

UPSTREAM = "upstream: http://127.0.0.1:8000\n"


def parse(text, environ=None, **flags):
    data = text if isinstance(text, bytes) else dedent(text).encode()
    return Source("s.yaml", environ or {}, flags).parse(data)


def make_lane(text, log):
    """Events are appended to `log`."""
    settings = parse(UPSTREAM + dedent(text))
    return Lane(
        direction="inbound",
        service="orders",
        upstream_name="orders",
        address="http://127.0.0.1:8000",
        connect_s=settings.upstream.connect_s,
        routes=settings.routes,
        deadline_headers=settings.deadline_headers,
        pulse=Pulse(),
        watches=Watches(settings.limits.watches),
        emit=lambda event, fields: log.append({"event": event, **fields}),
    )


class FakeRequest:
    request_id = b"id-1"

    def __init__(self, line="GET /x", **headers):
        self.method, self.target = line.encode().split(b" ")
        self._headers = {name.replace("_", "-").lower().encode(): v.encode() for name, v in headers.items()}

    def values(self, name):
        return [self._headers[name]] if name in self._headers else []
