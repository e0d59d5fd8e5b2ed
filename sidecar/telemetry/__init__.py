"""Metrics and the log."""

from sidecar.telemetry.deferred import defer

defer("prometheus_client")  # its metric objects are not used, since counts are plain numbers
