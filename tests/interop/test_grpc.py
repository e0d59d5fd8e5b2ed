"""grpcio's client and server. The first tests follow the cases of gRPC's interop descriptions."""

import json
import queue
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc import StatusCode

from tests.support.upstreams import Upstream
from tests.support.wire import PATIENCE_S, eventually, free_port

OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
REQUEST_SIZES, REPLY_SIZES = [27182, 8, 1828, 45904], [31415, 9, 2653, 58979]
AWKWARD_TEXT = "\t\ntest with whitespace\r\nand Unicode BMP ☺ and non-BMP 😈\t\n"


class Server(grpc.GenericRpcHandler):
    """A message is a line of JSON that says what to do, then padding."""

    def __init__(self, credentials=None, options=()):
        self.cancelled, self.budgets_s = threading.Event(), []
        self.grpc = grpc.server(ThreadPoolExecutor(16), [self], options=[*OPTIONS, *options])
        self.port = free_port()
        address = f"127.0.0.1:{self.port}"
        self.grpc.add_secure_port(address, credentials) if credentials else self.grpc.add_insecure_port(
            address
        )
        self.url = f"{'https' if credentials else 'http'}://{address}"
        self.grpc.start()

    def service(self, details):
        return {
            "/t.S/Unary": grpc.unary_unary_rpc_method_handler(self._obey),
            "/t.S/Upload": grpc.stream_unary_rpc_method_handler(lambda each, _: b"%d" % sum(map(len, each))),
            "/t.S/Download": grpc.unary_stream_rpc_method_handler(
                lambda orders, context: (self._obey(order, context) for order in orders.split(b"\n"))
            ),
            "/t.S/Duplex": grpc.stream_stream_rpc_method_handler(self._converse),
        }.get(details.method)

    def _converse(self, messages, context):
        context.add_callback(self.cancelled.set)
        return (self._obey(message, context) for message in messages)

    def _obey(self, message, context):
        order = json.loads(message.partition(b"\n")[0] or "{}")
        self.budgets_s.append(context.time_remaining())
        if order.get("echo"):
            metadata = dict(context.invocation_metadata())
            context.send_initial_metadata([("x-initial", metadata["x-initial"])])
            context.set_trailing_metadata([("x-trailing-bin", metadata["x-trailing-bin"])])
        if order.get("gzip"):
            context.set_compression(grpc.Compression.Gzip)
        if len(self.budgets_s) <= len(order.get("at first", [])):
            order = order["at first"][len(self.budgets_s) - 1]
        time.sleep(order.get("sleep", 0))
        if "unavailable" in order:
            context.set_trailing_metadata([("grpc-retry-pushback-ms", order["unavailable"])])
            context.abort(StatusCode.UNAVAILABLE, "not now")
        if "fail" in order:
            context.abort(StatusCode.UNKNOWN, order["fail"])
        return b"\0" * order.get("size", 0)


def order(padding=0, **keys):
    return json.dumps(keys).encode() + (b"\n" + b"\0" * padding if padding else b"")


def failure_of(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value.code(), caught.value.details()


@pytest.fixture
def serve():
    servers = []
    yield lambda *arguments, **keywords: servers.append(Server(*arguments, **keywords)) or servers[-1]
    for server in servers:
        server.grpc.stop(0).wait()


@pytest.fixture
def connect():
    channels = []

    def connect(port, *options):
        channels.append(grpc.insecure_channel(f"127.0.0.1:{port}", [*OPTIONS, *options]))
        return channels[-1]

    yield connect
    for channel in channels:
        channel.close()


@pytest.fixture(params=["inbound", "dependency over TLS"])
def way(request, start, serve, connect, authority):
    """The server, a channel that reaches it through a sidecar, and that sidecar."""
    if request.param == "inbound":
        server = serve()
        sidecar = start(upstream=server.url)
        return server, connect(sidecar.port), sidecar
    certificate = authority.issue_cert("127.0.0.1")
    pair = certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes()
    server = serve(grpc.ssl_server_credentials([pair]))
    keys = f"upstream: '{server.url}', listen: 0, tls: {{ca_file: {authority.path}}}"
    sidecar = start(f"outbound: {{listen: 0, dependencies: {{far: {{{keys}}}}}}}")
    return server, connect(sidecar.ports["far"]), sidecar


def test_unary_calls(way):
    _, channel, sidecar = way
    unary = channel.unary_unary("/t.S/Unary")
    assert unary(b"") == b""
    assert unary(order(271828, size=314159)) == b"\0" * 314159
    assert len(unary(order(20_000_000, size=30_000_000))) == 30_000_000
    assert len(unary(order(271828, size=314159, gzip=True), compression=grpc.Compression.Gzip)) == 314159
    futures = [unary.future(order(271828, size=size)) for size in range(314000, 314100)]
    assert [len(future.result()) for future in futures] == list(range(314000, 314100))

    metadata = [("x-initial", "value"), ("x-trailing-bin", b"\xab\x00\r\n\xff")]
    _, call = unary.with_call(order(echo=True), metadata=metadata)
    assert [*call.initial_metadata(), *call.trailing_metadata()] == metadata
    assert failure_of(lambda: unary(order(fail=AWKWARD_TEXT))) == (StatusCode.UNKNOWN, AWKWARD_TEXT)
    for method in ("/t.S/Missing", "/t.Missing/Unary"):
        assert failure_of(lambda: channel.unary_unary(method)(b""))[0] == StatusCode.UNIMPLEMENTED  # noqa: B023
    counted = [sidecar.metric("requests_total", grpc_status=status) for status in ("0", "2", "12")]
    assert (counted, sidecar.metric("failures_total")) == ([105, 1, 2], 0)


def test_all_three_kinds_of_stream(way):
    _, channel, sidecar = way
    assert channel.stream_unary("/t.S/Upload")(b"\0" * size for size in REQUEST_SIZES) == b"74922"
    orders = b"\n".join(order(size=size) for size in REPLY_SIZES)
    assert list(map(len, channel.unary_stream("/t.S/Download")(orders))) == REPLY_SIZES
    duplex, outbox = channel.stream_stream("/t.S/Duplex"), queue.Queue()
    assert list(duplex(iter([]))) == []
    replies = duplex(iter(outbox.get, None))
    for padding, size in zip(REQUEST_SIZES, REPLY_SIZES, strict=True):
        outbox.put(order(padding, size=size))
        assert len(next(replies)) == size
    outbox.put(order(fail="at the end"))
    assert failure_of(lambda: next(replies)) == (StatusCode.UNKNOWN, "at the end")
    outbox.put(None)
    assert sidecar.metric("failures_total") == 0


@pytest.mark.parametrize("ending", ["cancel", "deadline"])
def test_a_cancel_or_a_deadline_reaches_the_server(way, ending):
    server, channel, _ = way
    outbox = queue.Queue()
    replies = channel.stream_stream("/t.S/Duplex")(
        iter(outbox.get, None), 2 if ending == "deadline" else None
    )
    outbox.put(order(size=1))
    next(replies)
    if ending == "cancel":
        replies.cancel()
    assert replies.code() == (StatusCode.CANCELLED if ending == "cancel" else StatusCode.DEADLINE_EXCEEDED)
    assert server.cancelled.wait(PATIENCE_S)
    outbox.put(None)
    assert channel.unary_unary("/t.S/Unary")(order(size=1)) == b"\0"


def test_a_route_s_limit_names_the_cause_and_the_late_reply_is_counted(start, serve, connect):
    sidecar = start("routes: {POST /t.S/Unary: 1s}", upstream=serve().url)
    unary = connect(sidecar.port).unary_unary("/t.S/Unary")
    code, details = failure_of(lambda: unary(order(sleep=2)))
    assert (code, details.split()[0]) == (StatusCode.DEADLINE_EXCEEDED, "response_timeout")
    assert details.endswith(" ms: orders did not answer POST /t.S/Unary within 1000 ms")
    assert sidecar.event("late_reply")["grpc_status"] == 0


def test_the_server_s_deadline_is_shrunk_and_its_passing_is_no_cancel(start, serve, connect):
    server = serve()
    unary = connect(start("routes: {/t.S/Unary: 1s}", upstream=server.url).port).unary_unary("/t.S/Unary")
    assert failure_of(lambda: unary(order(sleep=2), timeout=60))[0] == StatusCode.DEADLINE_EXCEEDED
    assert server.budgets_s[0] < 1


def test_a_stream_with_no_route_outlasts_the_limit_and_its_pings_are_answered(start, serve, connect):
    sidecar = start("timeout: 1s", upstream=serve().url)
    pings = [
        ("grpc.keepalive_time_ms", 100),
        ("grpc.keepalive_timeout_ms", 1500),
        ("grpc.http2.max_pings_without_data", 0),
    ]
    orders = b"\n".join(order(size=1, sleep=sleep) for sleep in (0, 2.5))
    assert list(connect(sidecar.port, *pings).unary_stream("/t.S/Download")(orders)) == [b"\0"] * 2


def test_a_server_that_keeps_sending_goaway_costs_no_call(start, serve, connect):
    server = serve(options=[("grpc.max_connection_age_ms", 100)])
    unary = connect(start(upstream=server.url).port, ("grpc.enable_retries", 0)).unary_unary("/t.S/Unary")
    assert [unary(order(size=1, sleep=0.01)) for _ in range(100)] == [b"\0"] * 100


def test_a_server_that_is_not_there_is_unavailable(start, connect):
    unary = connect(start(upstream=f"http://127.0.0.1:{free_port()}").port).unary_unary("/t.S/Unary")
    code, details = failure_of(lambda: unary(b""))
    assert (code, details.split()[0]) == (StatusCode.UNAVAILABLE, "connection_refused")


def test_a_call_finishes_during_the_drain(start, serve, connect):
    server = serve()
    sidecar = start(upstream=server.url)
    future = connect(sidecar.port).unary_unary("/t.S/Unary").future(order(size=1, sleep=1))
    eventually(lambda: server.budgets_s)
    sidecar.process.send_signal(signal.SIGTERM)
    assert (future.result(), sidecar.wait()) == (b"\0", 0)


def test_no_call_is_lost_while_callers_are_asked_to_leave(start, serve, connect):
    sidecar = start(upstream=serve().url)
    call = connect(sidecar.port).unary_unary("/t.S/Unary")
    sidecar.process.send_signal(signal.SIGUSR1)
    sidecar.event("leaving")
    with ThreadPoolExecutor(20) as pool:
        assert set(pool.map(lambda _: call(order(size=1), timeout=PATIENCE_S), range(500))) == {b"\0"}


def test_a_client_that_leaves_at_its_deadline_is_a_timeout_and_keeps_its_connection(start, connect):
    wedged = Upstream("http2")
    sidecar = start("grace: 1m\nconcurrency: none", wedged.url)
    unary = connect(sidecar.port).unary_unary("/t.S/Unary")
    for _ in range(12):  # more than the resets that a connection is allowed
        calls = [unary.future(b"", timeout=0.6) for _ in range(100)]
        assert {call.code() for call in calls} == {StatusCode.DEADLINE_EXCEEDED}
    eventually(lambda: not sidecar.metric("in_flight"))
    # On a busy machine, some calls reach the sidecar so late that they seem to leave early.
    assert sidecar.metric("timeouts_total", cause="response_timeout") == sidecar.metric("watching") > 600
    assert sidecar.metric("requests_total", code="400") == len(sidecar.events("goaway")) == 0
    wedged.close()


def test_a_unary_call_is_retried_after_its_pushback_and_then_hedged(start, serve, connect):
    server = serve()
    sidecar = start("retry: true\nhedge: 500ms\nroutes: {/t.S/Unary: {idempotent: true}}", server.url)
    message = order(size=3, **{"at first": [{"unavailable": "300"}, {"sleep": 3}]})
    assert connect(sidecar.port).unary_unary("/t.S/Unary")(message, timeout=20) == b"\0" * 3
    first_s, second_s, third_s = server.budgets_s
    assert third_s + 0.4 < second_s < first_s - 0.2
    assert (sidecar.metric("retries_total"), sidecar.metric("hedges_total", result="won")) == (1, 1)


def test_the_servers_own_status_passes_when_it_asks_for_no_retry(start, serve, connect):
    server = serve()
    call = connect(start("retry: true\nidempotent: true", server.url).port).unary_unary("/t.S/Unary")
    assert failure_of(lambda: call(order(unavailable="-1"))) == (StatusCode.UNAVAILABLE, "not now")
    assert len(server.budgets_s) == 1
