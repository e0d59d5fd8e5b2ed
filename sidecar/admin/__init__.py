"""The admin port."""

from sidecar.telemetry.deferred import defer

defer("aiohttp")  # its client, its framework and the system's authorities would take over 4 MB
