"""What `explain` and `check` say of retries and hedges."""

import pytest
import yaml

from sidecar.advice.explanation import explain
from sidecar.advice.nesting import remarks_on
from sidecar.config.source import Source
from sidecar.config.written import as_yaml, policy_keys
from sidecar.core.routing.policy import Retry
from tests.support.settings import UPSTREAM, parse


def load(text):
    return Source("s.yaml", {}, {}).trace(f"{UPSTREAM}{text}".encode())


@pytest.mark.parametrize(
    ("config", "method", "header", "repeated", "why"),
    [
        ("", "GET", None, "---", "`retry` is off"),
        ("retry: true", "GET", None, "yy-", "502 or 503 or a lost connection, up to 3 tries"),
        ("retry: true\nhedge: auto", "POST", None, "y--", "not idempotent"),
        ("retry: true\nhedge: 1s\nidempotent: true", "POST", None, "yyy", "starts after 1s"),
        ("retry: true\nhedge: 1s", "PUT", "Content-Length: 2000000", "y--", "too large"),
        ("hedge: 1s", "GET", "X-Deadline-Ms: 900", "---", "limit of 900ms"),
        ("retry: true\nhedge: auto\nmode: observe", "GET", None, "---", "observed"),
    ],
)
def test_explain_says_whether_and_why(config, method, header, repeated, why):
    repeats = explain(load(config), method, "/", [header] if header else []).repeats
    verdicts = [repeats.if_not_sent, repeats.if_failed, repeats.if_slow]
    assert "".join("y" if each.repeated else "-" for each in verdicts) == repeated
    assert any(why in each.why for each in verdicts)


NEVER, UNSAFE = "hedge_never_fires", "hedge_not_idempotent"


@pytest.mark.parametrize(
    ("config", "kinds"),
    [
        ("routes: {GET /a: {timeout: 1s, hedge: 100ms}, /b: {hedge: auto}}", []),
        ("routes: {GET /a: {timeout: 1s, hedge: 990ms}}", [NEVER]),
        ("hedge: 2s\nroutes: {GET /a: 1s, GET /b: 9s}", [NEVER]),
        ("hedge: 1m", [NEVER]),
        ("routes: {GET /a: {hedge: auto, detached: 1m}}", [NEVER]),
        ("routes: {GET /a: {hedge: auto, concurrency: 1}}", [NEVER]),
        ("routes: {POST /a: {hedge: auto}}", [UNSAFE]),
        ("routes: {/shop.Orders/Get: {hedge: auto}}", [UNSAFE]),
        ("routes: {GET /a: {hedge: auto, idempotent: false}}", [UNSAFE]),
        ("routes: {POST /a: {hedge: auto, idempotent: true}}", []),
        ("hedge: auto\nroutes: {POST /a: 1s, GET /b: {detached: 1m}}", []),
    ],
)
def test_check_advises_on_a_hedge_that_is_never_sent(config, kinds):
    traced = load(config)
    assert [remark.kind for remark in remarks_on(traced, [traced])] == kinds


@pytest.mark.parametrize(
    ("outer", "own", "retry"),
    [
        ("false", "Yes", Retry(3, (502, 503))),
        ("true", "none", None),
        ("false", "{}", Retry()),
        ("{statuses: 429}", "{Tries: '2'}", Retry(2, (429,))),
        ("{tries: 5}", "true", Retry(5)),
        ("true", "{statuses: []}", Retry(3, ())),
    ],
)
def test_the_nearest_key_of_retry_wins_and_can_be_written_back(outer, own, retry):
    policy = (
        parse(f"{UPSTREAM}retry: {outer}\nroutes: {{/a: {{retry: {own}}}}}").inbound.routes.routes[0].policy
    )
    assert policy.retry == retry
    written = as_yaml(policy_keys(policy)["retry"])
    assert parse(f"{UPSTREAM}retry: {written}").inbound.routes.default.policy.retry == retry


def test_a_name_that_looks_like_a_number_is_written_as_text():
    assert [yaml.safe_load(as_yaml(value)) for value in ("404", 404, "10%")] == ["404", 404, "10%"]
