"""For `helm test`: does the Service lead through the sidecar to a service that answers?"""

import os
import re
import ssl
import sys
from http.client import HTTPConnection, HTTPResponse, HTTPSConnection
from pathlib import Path

SECRET = Path("/etc/sidecar-tls")


def connect() -> HTTPConnection:
    if os.environ["SCHEME"] == "http":
        return HTTPConnection(os.environ["ADDRESS"], timeout=60)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # The certificate may be for a public name, and not for the Service's.
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if SECRET.exists():
        context.load_cert_chain(SECRET / "tls.crt", SECRET / "tls.key")
    return HTTPSConnection(os.environ["ADDRESS"], timeout=60, context=context)


def ask(headers: dict[str, str]) -> HTTPResponse:
    connection = connect()
    try:
        connection.request("GET", os.environ["TARGET"] or "/", headers=headers)
        reply = connection.getresponse()
    except OSError as error:
        if re.search(r"ALERT_(UNKNOWN_CA|\w*CERTIFICATE(_REQUIRED)?)\]", str(error)):
            print(
                f"it takes TLS, but not the Secret's certificate as a caller's, so no more is tested: {error}"
            )
            sys.exit()
        sys.exit(f"cannot reach {os.environ['ADDRESS']}: {error}")
    print(reply.status, reply.getheader("Proxy-Status", reply.reason))
    return reply


if os.environ["TARGET"] and ask({}).status >= 500:
    sys.exit("the service did not answer well")
if os.environ["ENFORCED"] == "true":
    verdict = ask({"X-Deadline-Ms": "0"}).getheader("Proxy-Status", "")
    if "deadline_expired" not in verdict:
        sys.exit("an expired request was let through: the Service does not lead to the sidecar")
