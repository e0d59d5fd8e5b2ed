"""The member of W3C `baggage` that ties a service's calls to the request that caused them."""

import re
from typing import Final

from sidecar.core.message.request_ids import new_request_id

CONTEXT_NAME: Final = b"correlation-context"
LINK_PREFIX: Final = b"sidecar-link="
# What every SDK must carry. Past it, some drop the whole header, and with it the user's own members.
MOST_BYTES: Final = 8192
MOST_MEMBERS: Final = 64

_LINK: Final = re.compile(rb"(?:^|,)[ \t]*+sidecar-link[ \t]*+=[ \t]*+([^,; \t]*+)[^,]*+")


def _without_link(values: list[bytes]) -> tuple[bytes, list[bytes]]:
    """The other members, and the tokens."""
    if not values:
        return b"", []
    pieces = _LINK.split(b",".join([value.strip(b", \t") for value in values]))
    return b"".join(pieces[::2]).strip(b", \t"), pieces[1::2]


def _with_link(others: bytes, token: bytes) -> bytes:
    """It comes first, because some SDKs keep only the first members."""
    if not others:
        return LINK_PREFIX + token
    linked = b"%s%s,%s" % (LINK_PREFIX, token, others)
    return linked if len(linked) <= MOST_BYTES and linked.count(b",") < MOST_MEMBERS else others


def relink(
    baggage: list[bytes], context: list[bytes], inbound: bool
) -> tuple[bytes | None, bytes | None, bytes | None]:
    """From the values of `baggage` and of `Correlation-Context`, return one to replace each, and the token.

    None leaves a header alone. On the way in a new link replaces any other. On the way out it is taken off.
    The second header is .NET's name for baggage before version 10, which it reads only if there is no first.
    """
    others, tokens = _without_link(baggage)
    context_others, context_tokens = _without_link(context)
    new_baggage, new_context = others if tokens else None, context_others if context_tokens else None
    if inbound:
        token = new_request_id()
        if context and not others:
            return b"", _with_link(context_others, token), token
        return _with_link(others, token), new_context, token
    if not context_tokens:  # of several tokens, none is believed
        return new_baggage, None, None if not tokens else tokens[0] if len(tokens) == 1 else b""
    agreed = len(context_tokens) == 1 and tokens in ([], context_tokens)
    return new_baggage, new_context, context_tokens[0] if agreed else b""
