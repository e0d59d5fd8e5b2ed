"""Real clients connect with TLS, and present a certificate."""

import json
import subprocess
import time
from base64 import b64encode
from hashlib import sha256

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from playwright.async_api import async_playwright
from websockets.sync.client import connect as connect_websocket

from tests.interop.apps import BIG
from tests.interop.clients import program
from tests.interop.servers import serving
from tests.interop.test_grpc import OPTIONS, Server, failure_of, order
from tests.interop.test_real_peers import command_for
from tests.support.tls import caller_context
from tests.support.upstreams import Upstream
from tests.support.wire import free_port

NODE = """
const [url, ca, cert, key] = process.argv.slice(1), read = require("fs").readFileSync
const files = {ca: read(ca), cert: read(cert), key: read(key)}
require("https").get(url, files, reply => reply.pipe(process.stdout))
"""
IN_THE_PAGE = """async () => {
    const slow = await fetch("/slow"), socket = new WebSocket(`wss://${location.host}/ws`)
    socket.onopen = () => setTimeout(() => socket.send("echo"), 900)
    const echo = await new Promise(resolve => socket.onmessage = message => resolve(message.data))
    const cut = await fetch("/cut").then(reply => reply.text()).then(() => "whole", () => "cut")
    return [isSecureContext, slow.status, (await slow.json()).cause, echo, cut]
}"""


def https(sidecar):
    return sidecar.url.replace("http", "https")


def output(name, *arguments):
    return subprocess.run([program(name), *map(str, arguments)], capture_output=True, timeout=30)


@pytest.fixture
def mutual(secret):
    return f"listen_tls: {{{secret.keys}, client_ca_file: {secret.ca}}}\n"


@pytest.fixture
def uvicorn(tmp_path):
    port = free_port()
    with serving(command_for("uvicorn", port, tmp_path), port, tmp_path):
        yield f"http://127.0.0.1:{port}"


@pytest.mark.parametrize(
    ("protocol", "alpn", "options"),
    [("http1", "", []), ("http1", "", ["--tls-max", "1.2"]), ("http2", ", alpn: h2", ["--http2"])],
)
def test_curl(start, secret, protocol, alpn, options):
    upstream = Upstream(protocol)
    upstream.handle = lambda received: received.answer(json.dumps(received.fields).encode())
    sidecar = start(f"listen_tls: {{{secret.keys}, client_ca_file: {secret.ca}{alpn}}}", upstream.url)
    curl = ["curl", "-sS", "--noproxy", "*", "--cacert", secret.ca, *options, https(sidecar)]
    fields = json.loads(output(*curl, "--cert", secret.cert, "--key", secret.key).stdout)
    assert fields["x-forwarded-client-cert"].startswith(f"Hash={sha256(secret.der).hexdigest()};")
    assert (fields["x-forwarded-proto"], fields.get(":scheme", "http")) == ("https", "http")
    assert b"alert" in output(*curl).stderr
    upstream.close()


def test_node(start, mutual, secret, uvicorn):
    url = f"{https(start(mutual, uvicorn))}/big"
    assert output("node", "-e", NODE, url, secret.ca, secret.cert, secret.key).stdout == BIG


def test_a_websocket(start, mutual, secret, authority, uvicorn):
    url = https(start(mutual + "routes: {/ws: 600ms}", uvicorn)).replace("http", "ws") + "/ws"
    context = caller_context(authority, leaf=secret.leaf)
    with connect_websocket(url, ssl=context, max_size=None, proxy=None) as websocket:
        for message in ("hello", BIG + BIG, "still here"):
            websocket.send(message)
            assert websocket.recv() == message
            time.sleep(0.3)
    assert websocket.close_code == 1000


def test_grpcio(start, mutual, secret):
    server = Server()
    sidecar = start(mutual + "routes: {/t.S/Unary: 2s}", server.url)
    files = [path.read_bytes() for path in (secret.ca, secret.key, secret.cert)]
    address = f"127.0.0.1:{sidecar.port}"
    with grpc.secure_channel(address, grpc.ssl_channel_credentials(*files), OPTIONS) as channel:
        unary, duplex = channel.unary_unary("/t.S/Unary"), channel.stream_stream("/t.S/Duplex")
        assert len(unary(order(271_828, size=314_159))) == 314_159
        assert [*map(len, duplex(iter([order(size=9), order(size=70_000)])))] == [9, 70_000]
        assert failure_of(lambda: unary(order(sleep=2.3)))[0] == grpc.StatusCode.DEADLINE_EXCEEDED
    with grpc.secure_channel(address, grpc.ssl_channel_credentials(files[0]), OPTIONS) as channel:
        assert failure_of(lambda: channel.unary_unary("/t.S/Unary")(b""))[0] == grpc.StatusCode.UNAVAILABLE
    server.grpc.stop(0).wait()


async def test_chromium(start, secret, uvicorn):
    """It offers HTTP/2 first, which uvicorn does not speak."""
    sidecar = start(f"listen_tls: {{{secret.keys}}}\nroutes: {{/slow: 300ms, /ws: 800ms}}", uvicorn)
    key = x509.load_der_x509_certificate(secret.der).public_key()
    pin = b64encode(sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)).digest())
    flags = ["--no-proxy-server", f"--ignore-certificate-errors-spki-list={pin.decode()}"]
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program("chromium"), args=flags)
        page = await browser.new_page()
        await page.goto(https(sidecar))
        seen = await page.evaluate(IN_THE_PAGE)
        await browser.close()
    assert seen == [True, 504, "response_timeout", "echo", "cut"]
