"""A collector of spans. It decodes them with OpenTelemetry's own protobuf package."""

import gzip
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tests.support.wire import eventually, in_background


def _plain(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


def _spans_in(body):
    for of_resource in ExportTraceServiceRequest.FromString(body).resource_spans:
        for of_scope in of_resource.scope_spans:
            for span in of_scope.spans:
                yield SimpleNamespace(
                    resource=_plain(of_resource.resource.attributes),
                    scope=of_scope.scope.name,
                    trace=span.trace_id.hex(),
                    id=span.span_id.hex(),
                    parent=span.parent_span_id.hex(),
                    state=span.trace_state,
                    name=span.name,
                    kind=Span.SpanKind.Name(span.kind).removeprefix("SPAN_KIND_"),
                    began_ns=span.start_time_unix_nano,
                    began=span.start_time_unix_nano / 1e9,
                    ended=span.end_time_unix_nano / 1e9,
                    failed=span.status.code == Status.STATUS_CODE_ERROR,
                    attributes=_plain(span.attributes),
                )


class Collector:
    def __init__(self, tls=None):
        self.spans, self.posts = [], []
        self.answers = []  # statuses and bodies, for the next posts
        self.awake = threading.Event()
        self.awake.set()
        collector = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
                collector.posts.append((self.path, self.headers))
                collector.awake.wait()
                status, answer = collector.answers.pop(0) if collector.answers else (200, b"")
                collector.spans += _spans_in(body) if status == 200 else []
                with suppress(OSError):
                    self.wfile.write(
                        b"HTTP/1.1 %d -\r\nContent-Length: %d\r\n\r\n%s" % (status, len(answer), answer)
                    )

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self._server.server_port}"
        in_background(self._server.serve_forever, 0.02)

    def take(self, count, trace=None):
        """Once there are that many: in the order in which they began."""

        def found():
            return [span for span in self.spans if trace in (None, span.trace)]

        eventually(lambda: len(found()) >= count, f"{count} spans")
        assert len(found()) == count
        return sorted(
            found(), key=lambda span: (span.began_ns, ["SERVER", "INTERNAL", "CLIENT"].index(span.kind))
        )

    def close(self):
        self.awake.set()
        self._server.shutdown()
        self._server.server_close()
