"""Which pages may read the sidecar's own replies."""

import pytest

SHOP = "https://shop.example"
LISTED = "cors_origins: ['HTTPS://Shop.example:443/', 'http://localhost:3000']"


@pytest.mark.parametrize(
    ("config", "origin", "allowed", "credentials"),
    [
        ("", SHOP, None, None),
        (LISTED, SHOP, SHOP, "true"),
        (LISTED, "https://shop.example.evil.example", None, None),
        ("cors_origins: '*'", SHOP, "*", None),
        (f"cors_origins: ['*', '{SHOP}']", SHOP, SHOP, "true"),
    ],
)
def test_our_replies_carry_it_and_the_services_are_left_alone(scene, config, origin, allowed, credentials):
    ours = scene.begin(config).caller.request(fields={"origin": origin, "x-deadline-ms": 0}).result().fields
    assert ours.get("access-control-allow-origin") == allowed
    assert ours.get("access-control-allow-credentials") == credentials
    call, received = scene.send(fields={"origin": origin})
    received.answer(status=504)
    assert "access-control-allow-origin" not in call.result().fields


def test_the_only_listed_origin_can_read_the_refusal_of_a_head_that_is_too_large(scene):
    scene.begin(f"cors_origins: {SHOP}\nlimits: {{head_size: 1KiB}}")
    reply = scene.caller.request(fields={"cookie": "x" * 2000, "origin": SHOP}).result()
    assert (reply.status, reply.fields["access-control-allow-origin"]) == (431, SHOP)
