"""Models of services. They need only a clock, so `bench/` runs them in real time too."""

from collections import defaultdict, deque
from collections.abc import Callable
from heapq import heappop, heappush
from math import inf

from sim.clock import Clock
from sim.world import Request, World

COMMIT_WORKS = 25  # a group commit takes as long as this many of its members' work, and then that work


class Job:
    """One try of a request."""

    is_dropped = False

    def __init__(self, request: Request, budget_s: float, on_reply: Callable[[str], None]) -> None:
        self.request, self.budget_s, self.on_reply = request, budget_s, on_reply


class Service:
    """It has no bound on concurrency."""

    def __init__(self, clock: Clock, world: World) -> None:
        self.clock, self.world = clock, world
        self._meetings: dict[object, list[Job]] = defaultdict(list)

    def take(self, job: Job) -> None:
        if job.request.work_s:
            self.work(job)
        else:
            self.worked(job)

    def hang_up(self, job: Job) -> None:
        """Most services do not notice."""

    def work(self, job: Job) -> None:
        self.clock.at(self.clock.now + job.request.work_s, self.worked, job)

    def worked(self, job: Job) -> None:
        request, ready = job.request, [job]
        if request.meeting is not None:
            ready = self._meetings[request.meeting]
            ready.append(job)
            if len(ready) < request.meeting[1]:
                return
            del self._meetings[request.meeting]
        for each in ready:
            if each.request.wait_s != inf:
                self.clock.at(self.unpaused(self.clock.now + each.request.wait_s), each.on_reply, "ok")

    def unpaused(self, at: float) -> float:
        begins, ends = self.world.pause
        return ends if begins <= at < ends else at


class Workers(Service):
    """A backlog in arrival order."""

    def __init__(self, clock: Clock, world: World) -> None:
        super().__init__(clock, world)
        self._backlog: deque[Job] = deque()
        self._running: set[Job] = set()

    def work(self, job: Job) -> None:
        self._backlog.append(job)
        self._fill()

    def _fill(self) -> None:
        world, now = self.world, self.clock.now
        workers = world.size // 2 if world.halved[0] <= now < world.halved[1] else world.size
        while self._backlog and len(self._running) < workers:
            if not (job := self._backlog.popleft()).is_dropped:
                self._running.add(job)
                self.clock.at(self.unpaused(now + job.request.work_s), self._finish, job)

    def _finish(self, job: Job) -> None:
        if job in self._running:
            self._running.remove(job)
            self._fill()
            self.worked(job)


class Attentive(Workers):
    """It stops work when its caller hangs up."""

    def hang_up(self, job: Job) -> None:
        job.is_dropped = True
        self._running.discard(job)
        self._fill()


class Cores(Service):
    """Every request in progress shares them."""

    def __init__(self, clock: Clock, world: World) -> None:
        super().__init__(clock, world)
        self._jobs: list[tuple[float, int, Job]] = []
        self._progress = self._updated_at = 0.0
        self._version = 0

    def slowdown(self, crowding: float) -> float:
        return max(crowding, 1.0)

    def work(self, job: Job) -> None:
        self._update()
        heappush(self._jobs, (self._progress + job.request.work_s, self._version, job))
        self._plan()

    def _update(self) -> None:
        now, (begins, ends) = self.clock.now, self.world.pause
        running_s = now - self._updated_at - max(min(now, ends) - max(self._updated_at, begins), 0.0)
        self._progress += running_s / self.slowdown(len(self._jobs) / self.world.size)
        self._updated_at = now
        self._version += 1

    def _plan(self) -> None:
        if self._jobs:
            now, (begins, ends) = self.clock.now, self.world.pause
            due_at = now + (self._jobs[0][0] - self._progress) * self.slowdown(
                len(self._jobs) / self.world.size
            )
            if now < ends and due_at > begins:
                due_at += ends - max(now, begins)
            self.clock.at(due_at, self._finish, self._version)

    def _finish(self, version: int) -> None:
        if version == self._version:
            self._update()
            job = heappop(self._jobs)[2]
            self._plan()
            self.worked(job)


class Batching(Cores):
    """Its throughput rises with concurrency, ever more slowly, as a model server's does."""

    def slowdown(self, crowding: float) -> float:
        return 1 + crowding


class Thrashing(Cores):
    """Its throughput falls once there are more requests than cores, at worst to a third."""

    def slowdown(self, crowding: float) -> float:
        return max(crowding, 1.0) * min(max(0.8 + 0.2 * crowding, 1.0), 3.0)


class GroupCommit(Service):
    """All that came during one commit go into the next."""

    def __init__(self, clock: Clock, world: World) -> None:
        super().__init__(clock, world)
        self._next: list[Job] = []
        self._is_busy = False

    def work(self, job: Job) -> None:
        self._next.append(job)
        if not self._is_busy:
            self._commit([])

    def _commit(self, done: list[Job]) -> None:
        batch, self._next, self._is_busy = self._next, [], bool(self._next)
        if batch:
            work_s = sum(job.request.work_s for job in batch) * (1 + COMMIT_WORKS / len(batch))
            self.clock.at(self.unpaused(self.clock.now + work_s), self._commit, batch)
        for job in done:
            self.worked(job)


SERVICES = {
    "unbounded": Service,
    "workers": Workers,
    "attentive": Attentive,
    "cores": Cores,
    "batching": Batching,
    "thrashing": Thrashing,
    "group commit": GroupCommit,
}
