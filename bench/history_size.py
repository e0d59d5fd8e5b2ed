"""Prints the bytes that so many routes' history takes when it is full. The installed sidecar runs this.

In virtual time, each route gets a request a second for 7 minutes. Latencies are log-normal, and 1% fail.
"""

import random
import sys
import tracemalloc
from bisect import bisect_left

from sidecar.core.stats.activity import IN_TIME, Activity
from sidecar.core.stats.counts import FINE_BOUNDS

rng = random.Random(0)
tracemalloc.start()
activities = [Activity() for _ in range(int(sys.argv[1]))]
for now in map(float, range(7 * 60)):
    for activity in activities:
        took_s = rng.lognormvariate(-3, 0.6)
        if rng.random() < 0.01:
            activity.note(("500", "", "enforce"), 0, "", now)
        activity.count_request(bisect_left(FINE_BOUNDS, took_s), IN_TIME, took_s, now)
print(tracemalloc.get_traced_memory()[0])
