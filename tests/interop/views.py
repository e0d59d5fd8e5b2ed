"""Says which view ran, and what it believes of its caller."""

from flask import Flask, request

app = Flask(__name__)


@app.route("/admin", defaults={"view": "admin"})
@app.route("/public/admin", defaults={"view": "public"})
def describe(view):
    return {"view": view, "scheme": request.scheme, "local": request.remote_addr == "127.0.0.1"}
