"""A request in the core, in virtual time."""

from sidecar.core.lifecycle import outcome
from sidecar.core.lifecycle.admit import admit, open_exchange
from sidecar.core.lifecycle.edits import AttemptEdits


class Life:
    """An exchange, with the functions that take one as its methods."""

    def __init__(self, cluster, request, now, budget=None):
        """`budget` is the value of the caller's header."""
        request.deadline_fields = None if budget is None else [(b"x-deadline-ms", budget)]
        self.exchange, self.late = open_exchange(cluster, request, False, now, now), None
        assert admit(self.exchange, False, now) is None

    def __getattr__(self, name):
        return getattr(self.exchange, name)

    def send(self, now):
        self.exchange.sending(now)
        return AttemptEdits(self.exchange, now)

    def hang_up(self, now):
        outcome.caller_hung_up(self.exchange, now)

    def finish(self, now, status=200, grpc_status=-1):
        self.exchange.status, self.exchange.grpc_status = status, grpc_status
        outcome.finish(self.exchange, now)

    def expire(self, now, stalled=False):
        return self._failure_of(outcome.expire(self.exchange, now, stalled))

    def fail(self, cause, now):
        return self._failure_of(outcome.fail(self.exchange, cause, now))

    def _failure_of(self, ended):
        self.late = ended and ended.late
        return ended and ended.failure
