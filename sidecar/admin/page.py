"""The status page, as one document that needs nothing from anywhere else."""

from base64 import b64encode
from hashlib import sha256
from pathlib import Path

from aiohttp.web_response import Response

_SCRIPTS = ("nodes", "words", "failing", "history", "latency", "tables", "process", "main")


def _read(name: str) -> str:
    return (Path(__file__).with_name("static") / name).read_text("utf-8")


def _allow(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"


def status_page() -> Response:
    """Read each time, in a thread: it is rarely asked for, and should cost no memory until then."""
    html, style = _read("index.html"), _read("style.css")
    script = "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f"<script>{script}</script>")
    policy = (
        f"default-src 'none'; style-src {_allow(style)}; script-src {_allow(script)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
    )
    headers = {"Content-Security-Policy": policy, "Cache-Control": "no-store"}
    return Response(text=html, content_type="text/html", headers=headers)
