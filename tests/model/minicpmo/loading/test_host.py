from types import SimpleNamespace

import pytest

from duplex_model.minicpmo.loading import host
from duplex_model.minicpmo.runtime.memory import GIB


@pytest.mark.parametrize(
    ("limit", "gpus", "allowed_gib", "expected_gib"),
    [
        ("max", 1, None, 60),
        ("max", 4, None, 15),
        (48 * GIB, 1, None, 20),
        (4 * GIB, 1, None, 0),
        ("max", 4, 100, 100),
        (48 * GIB, 1, 100, 40),
        ("max", 1, 0, 0),
    ],
)
def test_parking_takes_its_share_of_the_host_and_keeps_within_a_container(
    limit, gpus, allowed_gib, expected_gib, tmp_path, monkeypatch
):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    monkeypatch.setattr(host, "_CGROUP_LIMITS", [tmp_path / "memory.max", tmp_path / "absent"])
    monkeypatch.setattr(host.psutil, "virtual_memory", lambda: SimpleNamespace(available=128 * GIB))
    monkeypatch.setattr(host, "_gpus", lambda: gpus)
    monkeypatch.setattr(host, "_link_bytes_per_s", lambda device: 1e9)
    assert host.measure_host(None, allowed_gib).free_bytes == expected_gib * GIB
