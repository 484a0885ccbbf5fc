"""A container's memory limit, from files laid out as the kernel's documentation has them."""

import pytest

from jaxllm.runtime.devices import cgroup

VERSION_2 = {
    "outer/memory.max": "1000",
    "outer/memory.current": "700",
    "outer/memory.stat": "anon 600\nactive_file 30\ninactive_file 70\n",
    "outer/inner/memory.max": "max",
    "outer/inner/memory.current": "5",
}
# A container sees its own group at the root, though its path is longer.
VERSION_1 = {"memory/memory.limit_in_bytes": "900", "memory/memory.usage_in_bytes": "100"}


@pytest.mark.parametrize(
    ("membership", "files", "room"),
    [
        ("0::/outer/inner", VERSION_2, [400]),
        ("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a", VERSION_1, [800]),
        ("0::/", {}, []),
    ],
)
def test_the_room_under_each_cgroup_limit_is_read(tmp_path, monkeypatch, membership, files, room):
    for name, text in (files | {"self": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text.rstrip() + "\n")
    monkeypatch.setattr(cgroup, "MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(cgroup, "MOUNT", tmp_path)
    assert list(cgroup.room()) == room
