import pytest

from tmask_cache.system.resources import container_memory, free_memory


@pytest.mark.parametrize(
    ("membership", "folder", "limit_file", "used_key", "unlimited"),
    [
        ("0::/job/step\n", "", "memory.max", "anon", "max"),
        ("5:cpu:/\n4:memory:/job/step\n", "memory", "memory.limit_in_bytes", "total_rss", str(2**63)),
    ],
)
def test_a_parent_groups_limit_counts_and_the_page_cache_does_not(
    tmp_path, membership, folder, limit_file, used_key, unlimited
):
    (tmp_path / "cgroup").write_text(membership)
    for group, limit in (("job", "8000"), ("job/step", unlimited)):
        (tmp_path / folder / group).mkdir(parents=True)
        (tmp_path / folder / group / limit_file).write_text(limit + "\n")
        (tmp_path / folder / group / "memory.stat").write_text(f"{used_key} 3000\nfile 4000\n")
    assert min(container_memory(tmp_path / "cgroup", tmp_path)) == 5000


def test_a_cap_includes_what_the_process_holds():
    assert free_memory(0.001) == 0
    assert 0 < free_memory(1000) <= 1000e9
