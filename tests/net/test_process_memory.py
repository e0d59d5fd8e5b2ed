import pytest

from sidecar.net.process_memory import cgroup_limit
from tests.support.settings import UPSTREAM, parse

MIB = 1 << 20


@pytest.mark.parametrize(
    ("cgroups", "files", "limit"),
    [
        ("0::/", {"memory.max": 128 * MIB}, 128 * MIB),
        ("0::/", {"memory.max": "max"}, 512 * MIB),
        ("0::/pod/own", {"pod/own/memory.max": "max", "pod/memory.max": 900 * MIB}, 900 * MIB),
        ("4:memory:/docker/ab\n0::/", {"memory/memory.limit_in_bytes": 256 * MIB}, 256 * MIB),
        ("4:cpu,memory:/a", {"memory/a/memory.limit_in_bytes": 9223372036854771712}, 512 * MIB),
        (None, {}, 512 * MIB),
    ],
)
def test_the_default_limit_is_the_cgroups(tmp_path, cgroups, files, limit):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": cgroups} if cgroups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cgroup_limit(tmp_path) == limit


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *[(text, 128 * MIB) for text in ("128MiB", "128Mi", "128 mib", "134217728", "1.34217728e+08")],
        *[("128M", 128_000_000), ("128MB", 128_000_000), ("0.5Gi", 512 * MIB)],
    ],
)
def test_a_limit_is_written_as_in_kubernetes(text, size):
    assert parse(f"{UPSTREAM}limits: {{memory: {text}}}").limits.memory_bytes == size
