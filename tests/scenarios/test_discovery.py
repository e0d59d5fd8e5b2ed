import yaml

from tests.support.process import sidecar_command
from tests.support.wire import eventually


def answered(scene, line, *headers):
    call, received = scene.send(line, *headers)
    received.answer()
    assert call.result().status == 200


def test_traffic_with_no_route_becomes_routes_and_never_a_label(scene):
    sidecar = scene.begin("timeout: 9s\nroutes: {GET /known: 1s}  # ours").sidecar
    for line in ("GET /known", "GET /orders/41?key=private", "GET /orders/42", "DELETE /carts/7/items/8"):
        answered(scene, line)
    answered(scene, "POST /shop.v20250101.Orders/Watch", {"Content-Type": "application/connect+json"})
    shown = sidecar.admin("/unrouted").body
    assert b"/orders/{id}" in shown and b"private" not in shown and b"41" not in shown
    assert b"/orders" not in sidecar.admin("/metrics").body + sidecar.admin("/status").body

    expected = {
        "GET /known": "1s",
        "GET /orders/{id}": "9s",
        "DELETE /carts/{id}/items/{id}": "9s",
        "POST /shop.v20250101.Orders/Watch": {"timeout": "9s", "stream": True},
    }
    assert (
        yaml.safe_load(sidecar_command("suggest", sidecar.admin_port, "--discover").stdout)["routes"]
        == expected
    )
    assert "/orders" not in sidecar_command("suggest", sidecar.admin_port).stdout

    result = sidecar_command("suggest", sidecar.admin_port, "--discover", "--write", sidecar.config)
    assert result.returncode == 0, result.stderr
    assert yaml.safe_load(sidecar.config.read_text())["routes"] == expected
    eventually(lambda: sidecar.admin("/unrouted").json["requests"] == [])
    answered(scene, "GET /orders/43")
    assert sidecar.metric("requests_total", route="GET /orders/{id}") == 1
