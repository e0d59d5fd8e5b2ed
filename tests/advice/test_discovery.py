"""From the requests that matched no route to templates, through the real core in virtual time."""

import random
import string
import uuid

import pytest

from sidecar.admin.unrouted import describe_unrouted
from sidecar.advice.discovery import discover
from sidecar.advice.suggestion import Wishes, propose
from sidecar.core.routing.keys import parse_key
from sidecar.core.stats.status import UnroutedKind
from sidecar.core.stats.unrouted import LONGEST_PATH, MOST_KINDS, SAMPLES_A_SECOND, masked_path
from tests.advice.test_suggestion import Pod
from tests.support.lives import Life
from tests.support.settings import UPSTREAM, make_request, parse


class Traffic(Pod):
    def __init__(self, config=""):
        super().__init__(config)
        self.settings, self.now = parse(f"service: orders\n{UPSTREAM}{config}"), 0.0
        self.sample = self.clusters["orders"].registries.unrouted

    def get(self, lines, status=200, gap_s=0.01):
        for line in lines:
            self.now += gap_s
            exchange = Life(self.clusters["orders"], make_request(line), self.now)
            exchange.send(self.now)
            exchange.reply_began(False, self.now)
            exchange.finish(self.now, status, -1)
        return self

    @property
    def proposed(self):
        proposal = propose([self.status], Wishes())
        discover(proposal, list(filter(None, describe_unrouted(self.sample, self.settings))))
        return {each.key for each in proposal.routes if each.verdict == "discovered"}


def words(count, seed=0):
    chance = random.Random(seed)
    return ["".join(chance.choices(string.ascii_lowercase, k=9)) for _ in range(count)]


@pytest.mark.parametrize(
    "segment",
    [
        "7",
        "-1",
        uuid.UUID(int=7**40),
        "2027-01-04",
        "42.json",
        "SKU-7",
        "ord_8aK29xQ71",
        "a@b.example",
        "x" * 60,
    ],
)
def test_one_id_is_enough_to_know_it(segment):
    assert Traffic().get([f"GET /a/{segment}/b?secret=1"]).proposed == {"GET /a/{id}/b"}


@pytest.mark.parametrize("segment", ["v2", "v1beta1", "oauth2", "sha256", "2fa", ".well-known", "items:get"])
def test_a_name_is_not_an_id(segment):
    assert Traffic().get([f"POST /{segment}/a"]).proposed == {f"POST /{segment}/a"}


def test_segments_that_vary_become_ids_and_the_names_of_an_api_do_not():
    names = words(14, 1)
    lines = [f"GET /api/v1/{name}" for name in names]
    lines += [
        f"GET /repos/{owner}/{repo}/issues" for owner, repo in zip(words(40), words(40, 2), strict=True)
    ]
    lines += [f"PUT /settings/{name}" for name in names] * 5 + ["HEAD /users/me", "GET /users/1", "GET /"]
    assert Traffic().get(lines).proposed == {
        *(f"GET /api/v1/{name}" for name in names),
        *(f"PUT /settings/{name}" for name in names),
        *("GET /repos/{id}/{id}/issues", "GET /users/me", "GET /users/{id}", "GET /"),
    }


def test_what_has_a_route_or_is_refused_is_not_kept():
    traffic = Traffic("routes: {'GET /a/{n}': 1s}").get(["GET /a/1", "POST /a/1"])
    for status in (400, 401, 403, 404, 405, 501, 503):
        traffic.get([f"GET /{name}" for name in words(10)], status)
    assert (traffic.proposed, len(traffic.sample.seen)) == ({"POST /a/{id}"}, 1)


def test_no_proposal_takes_requests_from_a_route_that_is_listed():
    traffic = Traffic("routes: {'/report?full': 1m}").get(["GET /report", "GET /other", "ALL /other"])
    assert traffic.proposed == {"GET /other"}


def test_a_host_that_no_config_could_name_is_not_proposed():
    proposal = propose([Pod("outbound: {}").status], Wishes())
    hosts = ["http://127.1:81", "http://stock:80"]
    discover(
        proposal,
        [UnroutedKind(direction="outbound", upstream="other", address=each, seen=1) for each in hosts],
    )
    assert [each.address for each in proposal.routes if each.address] == ["http://stock"]


def test_a_scanner_that_is_answered_cannot_grow_it_or_push_out_the_real_routes():
    traffic = Traffic()
    for name in words(3 * MOST_KINDS):
        traffic.get([f"GET /{name}", "GET /orders/7"])
        assert len(traffic.sample.seen) <= MOST_KINDS
    assert traffic.get(["POST /late/comer"] * 3).proposed == {
        "GET /{id}",
        "GET /orders/{id}",
        "POST /late/comer",
    }


def test_under_heavy_traffic_only_a_sample_is_looked_at():
    traffic = Traffic().get(["GET /a"] * 20_000, gap_s=0.0001)
    assert sum(traffic.sample.seen.values()) == pytest.approx(12 * SAMPLES_A_SECOND, abs=2)


@pytest.mark.parametrize("seed", range(20))
def test_any_target_gives_a_valid_key_that_fits_it(seed):
    chance = random.Random(seed)
    pieces = [
        "/",
        "/",
        "/",
        "a",
        "1",
        ".",
        "..",
        "*",
        "{",
        "}",
        ":",
        "%2F",
        "%41",
        "$",
        "[",
        "é",
        "?",
        "x" * 40,
    ]
    for _ in range(50):
        line = "GET /" + "".join(chance.choices(pieces, k=chance.randint(0, 60)))
        path = masked_path(b"GET", line[4:].encode(), False)
        assert len(path) <= LONGEST_PATH and parse_key(path)
        table = parse(f"{UPSTREAM}routes: {{'{path}': 1s}}").inbound.routes
        assert table.match(make_request(line)).key == path


def test_it_says_that_it_saw_no_request_only_if_it_saw_none():
    for lines, says_so in (([], True), (["GET /report"] * 50, False)):
        traffic = Traffic("routes: {'/report?full': 1s}").get(lines)
        proposal = propose([traffic.status], Wishes())
        discover(proposal, list(filter(None, describe_unrouted(traffic.sample, traffic.settings))))
        assert not traffic.proposed
        assert ("No request that matched no route was seen." in proposal.notes) == says_so
