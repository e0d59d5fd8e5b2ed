"""The status page's filter. It finds what the page shows, and the route that a real path would take."""

from collections.abc import Iterable, Iterator

from sidecar.config.settings import OTHER
from sidecar.core.lifecycle.cluster_info import INBOUND, ClusterInfo
from sidecar.core.message.request import SampleRequest
from sidecar.core.routing.table import DEFAULT_LABEL, Route
from sidecar.core.stats.recent import Record

LONGEST = 500
_USUAL_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")


def _as_shown(direction: str, upstream: str, route: str) -> str:
    """In the words of `static/words.js`."""
    way = f"call to {'a host that is not listed' if upstream == OTHER else upstream}"
    return f"{'any other request' if route == DEFAULT_LABEL else route} {way * (direction != INBOUND)}"


class Search:
    def __init__(self, text: str) -> None:
        self._typed = text.split()
        self._words = set(text.casefold().split())

    def _finds(self, texts: Iterable[object]) -> bool:
        text = " ".join(map(str, filter(None, texts))).casefold()
        return all(word in text for word in self._words)

    def finds_route(self, cluster: ClusterInfo, route: Route, causes: Iterable[str]) -> bool:
        if not self._words:
            return True
        return self._finds(
            [_as_shown(cluster.direction, cluster.upstream_name, route.label), route.key, *causes]
        )

    def finds_record(self, record: Record) -> bool:
        if not self._words:
            return True
        shown = _as_shown(record.direction, record.upstream, record.route)
        ids = record.request_id, record.trace_id
        return self._finds([shown, record.method, record.path, record.cause, record.culprit, *ids])

    def routes_taken(self, cluster: ClusterInfo) -> Iterator[Route]:
        """If a path was typed, with or without its method."""
        if 0 < len(self._typed) <= 2 and self._typed[-1].startswith(("/", "http://", "https://")):
            *methods, target = (word.encode(errors="replace") for word in self._typed)
            for method in methods or map(str.encode, _USUAL_METHODS):
                yield cluster.routes.match(SampleRequest(method.upper(), target))
