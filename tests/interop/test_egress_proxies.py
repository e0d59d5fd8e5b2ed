"""Calls go out through Debian's Tinyproxy, and signed ones arrive with a signature that still holds."""

import botocore.session
import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import ClientError

from tests.interop.clients import program
from tests.interop.servers import serving
from tests.support.wire import free_port, reply

KEYS = Credentials("test-key", "test-secret")


@pytest.fixture
def tinyproxy(tmp_path):
    port, config = free_port(), tmp_path / "tinyproxy.conf"
    config.write_text(f"Listen 127.0.0.1\nPort {port}\nBasicAuth shop hunter2\nLogLevel Connect\n")
    with serving([program("tinyproxy"), "-d", "-c", config], port, tmp_path):
        yield f"http://shop:hunter2@127.0.0.1:{port}"


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_tinyproxy_carries_calls_with_the_right_password_alone(
    worker, make_service, tinyproxy, tmp_path, scheme
):
    service, trust = make_service(scheme)
    service.answer_always(lambda sent: reply(sent.head + sent.body))
    sidecar = worker("far", service.url, f"{trust}proxy: {tinyproxy}")
    for _ in range(3):
        echo = sidecar.call("POST http://far/a?b", body=b"x" * 200_000).read_message().body
        assert echo.startswith(b"POST /a?b HTTP/1.1") and echo.endswith(b"x" * 200_000)
        assert b"X-Deadline-Ms" in echo and b"authorization" not in echo.lower()
    asked = f"CONNECT {service.url[8:]} " if scheme == "https" else f"POST {service.url}/a?b "
    assert asked in (tmp_path / "output").read_text()

    sidecar = worker("far", service.url, f"{trust}proxy: {tinyproxy.replace('hunter2', 'hunter3')}")
    answer = sidecar.call("GET http://far/").read_message()
    assert answer.status in (401, 502, 503) and b"hunter" not in answer.body


def as_s3(sent):
    """It signs what has come, and compares."""
    authorization = sent["Authorization"]
    names = authorization.partition("SignedHeaders=")[2].partition(",")[0].split(";")
    method, target, _ = sent.lines[0].split(" ")
    request = AWSRequest(
        method, f"http://{sent['Host']}{target}", {name: sent[name] for name in names}, sent.body
    )
    request.context["timestamp"], signer = sent["X-Amz-Date"], S3SigV4Auth(KEYS, "s3", "us-east-1")
    signature = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    return reply(b"", status="200 OK" if authorization.endswith(signature) else "403 Forbidden")


@pytest.mark.parametrize("way", ["its own port", "http_proxy", "its own port and an egress proxy"])
@pytest.mark.parametrize("keep_host", [True, False])
def test_a_signature_holds_only_with_keep_host(worker, service, tinyproxy, way, keep_host):
    service.answer_always(as_s3)
    sidecar = worker(
        "s3", service.url, f"keep_host: {keep_host}\n" + f"proxy: {tinyproxy}" * ("egress" in way)
    )
    proxies = {"http": f"http://127.0.0.1:{sidecar.outbound_port}"} if way == "http_proxy" else {}
    client = botocore.session.Session().create_client(
        "s3",
        "us-east-1",
        endpoint_url="http://s3" if proxies else f"http://127.0.0.1:{sidecar.ports['s3']}",
        aws_access_key_id=KEYS.access_key,
        aws_secret_access_key=KEYS.secret_key,
        config=Config(proxies=proxies, s3={"addressing_style": "path"}, retries={"total_max_attempts": 1}),
    )
    try:
        answer = client.put_object(
            Bucket="shop", Key="a b/é+1.txt", Body=b"x" * 1000, Metadata={"by": "cart"}
        )
    except ClientError as error:
        answer = error.response
    assert answer["ResponseMetadata"]["HTTPStatusCode"] == (200 if keep_host else 403)
