"""Finds requests that a caller's route and an owner's route both fit.

It only proposes them. The real route tables then say which route each would get.
"""

from collections.abc import Iterator, Sequence
from urllib.parse import quote_from_bytes

from sidecar.core.message.request import Request, SampleRequest
from sidecar.core.routing.keys import Kind, Pattern, Segment

ANYTHING = b"~any~"  # a segment, and a method, that no route names

_REST = Segment(Kind.REST)

Path = tuple[bytes, ...]


def sample_request(path: Path, *patterns: Pattern) -> Request:
    """One that fits all these patterns, if any can."""
    methods = {pattern.method for pattern in patterns if pattern.method}
    wanted = {condition for pattern in patterns for condition in pattern.query}
    query = "&".join(f"{quote_from_bytes(name)}={quote_from_bytes(value or b'')}" for name, value in wanted)
    return SampleRequest(
        b"HEAD" if b"HEAD" in methods else min(methods, default=ANYTHING),
        b"/%s?%s" % (b"/".join(path), query.encode()),
        [header for pattern in patterns for header in pattern.headers],
    )


def _conflict(one: Pattern, other: Pattern) -> bool:
    """Whether only a request that gave one name two values could fit both."""
    return any(
        name == other_name and value and other_value and value != other_value
        for ours, theirs in ((one.query, other.query), (one.headers, other.headers))
        for name, value in ours - theirs
        for other_name, other_value in theirs - ours
    )


def plainest(segment: Segment) -> bytes:
    """Text that fits it, and nothing more specific."""
    return ANYTHING.join(segment.texts) if segment.texts else ANYTHING


def meetings(
    calls: Sequence[Pattern], owns: Sequence[Pattern], path: Path = ()
) -> Iterator[tuple[Pattern, Pattern, Path]]:
    """Pairs whose paths overlap, each with a path that fits both. All that are given fit `path` so far."""
    (ended, ours), (also_ended, theirs) = _by_segment(calls, len(path)), _by_segment(owns, len(path))
    for call in [*ended, *ours.get(_REST, [])]:
        for own in [*also_ended, *theirs.get(_REST, [])]:
            if _conflict(call, own):
                continue
            yield call, own, path
            if call.segments[-1:] == own.segments[-1:] == (_REST,):  # other routes may take some lengths
                yield from ((call, own, path + (ANYTHING,) * more) for more in (1, 2, 3, 8))
    open_segments = [segment for segment in theirs if segment.kind is not Kind.LITERAL]
    for segment, patterns in ours.items():
        candidates = list(theirs) if segment.kind is not Kind.LITERAL else [segment, *open_segments]
        for other in candidates:
            if other in theirs and not segment == other == _REST and (text := _common(segment, other)):
                yield from meetings(patterns, theirs[other], (*path, text))


def _by_segment(
    patterns: Sequence[Pattern], depth: int
) -> tuple[list[Pattern], dict[Segment, list[Pattern]]]:
    """Those that have ended, and the others by what they take next."""
    ended = []
    groups: dict[Segment, list[Pattern]] = {}
    for pattern in patterns:
        if depth < len(pattern.segments) or pattern.segments[-1:] == (_REST,):
            groups.setdefault(pattern.segments[min(depth, len(pattern.segments) - 1)], []).append(pattern)
        else:
            ended.append(pattern)
    return ended, groups


def _common(one: Segment, other: Segment) -> bytes | None:
    for narrow, wide in ((one, other), (other, one)):
        text = plainest(narrow)
        if narrow == wide or (wide.kind > Kind.PARTIAL and narrow.kind <= wide.kind):
            return text
        if wide.kind is Kind.PARTIAL and wide.matches_partly(text):
            return text
    return None
