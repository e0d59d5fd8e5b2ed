"""Starts what stands behind the proxies."""

import subprocess
import sys
from pathlib import Path

from bench.processes import OTHER_CORE, Server, free_port
from bench.proxies import DEPENDENCY, nginx_server
from bench.setup import WORK, program

CERTIFICATE = WORK / "certificate.pem"
UNBOUND_STATUS = 409
P256, RSA = "ec -pkeyopt ec_paramgen_curve:P-256", "rsa:2048"


def start_service(kind: str, port: int) -> Server:
    """One of those in services.py."""
    return Server(kind, [sys.executable, "-m", "bench.services", kind, port], port, OTHER_CORE)


def web_server(tls_port: int = 0) -> Server:
    """It answers as the query's `reply` says. `bound` refuses a deadline of 20 s or more."""
    (WORK / "large").write_bytes(b"x" * (1 << 20))
    small = f'return 200 "{"x" * 1024}";'
    port = free_port()
    server = f"""
        default_type application/json;
        location / {{
            if ($arg_reply != small) {{ rewrite ^ /$arg_reply last; }}
            {small}
        }}
        location = /bound {{
            if ($http_x_deadline_ms ~ "^[2-9][0-9]{{4}}") {{ return {UNBOUND_STATUS}; }}
            {small}
        }}
        location = /linked {{
            if ($http_baggage !~ ^sidecar-link=) {{ return {UNBOUND_STATUS}; }}
            {small}
        }}
        location = /chunked {{ ssi on; ssi_types *; {small} }}
        location = /closing {{ keepalive_timeout 0; {small} }}
        location = /large {{ root {WORK}; }}
        location = /read {{
            client_body_buffer_size 2m; set $small "/?reply=small"; proxy_pass http://itself$small;
        }}"""
    # nginx's `return` answers before it has read a body. Its proxy reads first.
    http = f"""
        upstream itself {{ server 127.0.0.1:{port}; keepalive 64; }}
        proxy_http_version 1.1; proxy_pass_request_body off;
        proxy_set_header Content-Length ""; proxy_set_header Connection "";"""
    return nginx_server("upstream", port, http, server + (_tls(tls_port) if tls_port else ""))


def tls_web_server(port: int) -> Server:
    """`/small` is a few bytes, and `/large` 64 MiB."""
    with (WORK / "huge").open("wb") as huge:
        huge.truncate(64 << 20)
    server = f'location = /small {{ return 200 "ok"; }} location = /large {{ alias {WORK}/huge; }}'
    server += _tls(port).replace(" ssl;", " ssl backlog=8192 sndbuf=64k;", 1)
    started = nginx_server("tls-upstream", free_port(), "", server, core=OTHER_CORE)
    started.port = port
    return started


def make_certificate(path: Path, kind: str) -> Path:
    """Return a file that holds it with its key."""
    both = path.with_suffix(".key")
    request = f"req -x509 -nodes -days 1 -newkey {kind} -subj /CN={DEPENDENCY}"
    request += f" -addext subjectAltName=DNS:{DEPENDENCY}"
    subprocess.run(
        [program("openssl"), *request.split(), "-keyout", both, "-out", path], check=True, capture_output=True
    )
    both.write_text(path.read_text() + both.read_text())
    return both


def _tls(port: int) -> str:
    """One version and one cipher, so that every proxy does the same work."""
    key = make_certificate(CERTIFICATE, P256)
    return f"""
        listen 127.0.0.1:{port} ssl; ssl_certificate {CERTIFICATE}; ssl_certificate_key {key};
        ssl_protocols TLSv1.3; ssl_conf_command Ciphersuites TLS_AES_128_GCM_SHA256;"""
