"""Reads how long an upstream asks to be left alone."""

from datetime import UTC
from email.utils import parsedate_to_datetime
from math import inf

from sidecar.core.message.request import Head


def pushback_s(reply: Head, unix_time: float) -> float:
    """0 if it does not say, and infinite if it asks for no retry at all."""
    for value in reply.values(b"grpc-retry-pushback-ms"):
        return float(value) / 1000 if value.isdigit() else inf  # gRPC's proposal A6
    for value in reply.values(b"retry-after"):
        try:
            seconds = float(value)
        except ValueError:
            seconds = _seconds_until(value, reply.values(b"date"), unix_time)
        return seconds if seconds > 0 else 0.0
    return 0.0


def _seconds_until(date: bytes, sent: list[bytes], unix_time: float) -> float:
    """By the upstream's own clock, if its reply is dated."""
    try:
        return _unix_time_of(date) - (_unix_time_of(sent[0]) if sent else unix_time)
    except (ValueError, OverflowError):
        return 0.0


def _unix_time_of(date: bytes) -> float:
    moment = parsedate_to_datetime(date.decode())
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
