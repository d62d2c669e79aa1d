"""RAM limits, read from cgroup trees laid out as schedulers and containers do."""

import pytest

from convmagic.model.units import MIB
from convmagic.probes import system

JOB = "slurm/uid_7/job_42"
NO_V1_LIMIT = 2**63 - 4096


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "_CGROUPS", tmp_path)
    monkeypatch.setattr(system, "_MEMBERSHIP", tmp_path / "membership")

    def read(membership, groups):
        """`groups` maps each folder to its (limit, use)."""
        (tmp_path / "membership").write_text(membership)
        for name, (limit, used) in groups.items():
            folder, v1 = tmp_path / name, name.startswith("memory")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / ("memory.limit_in_bytes" if v1 else "memory.max")).write_text(f"{limit}\n")
            (folder / "memory.stat").write_text(f"rss 0\ntotal_rss {used}\n" if v1 else f"anon {used}\n")
        found = system.read_host()
        return found.total, found.available

    return read


@pytest.mark.parametrize("controllers", ["memory", "cpu,memory,pids"])
def test_a_slurm_job_under_cgroup_v1(read, controllers):
    groups = {
        "memory": (NO_V1_LIMIT, 900 * MIB),
        f"memory/{JOB}": (64 * MIB, 24 * MIB),
        f"memory/{JOB}/step_0/task_0": (NO_V1_LIMIT, 8 * MIB),
        "memory/slurm/uid_7/job_43": (16 * MIB, 0),
    }
    membership = f"9:cpuset:/other\n4:{controllers}:/{JOB}/step_0/task_0\n0::/system.slice/slurmd.service\n"
    assert read(membership, groups) == (64 * MIB, 40 * MIB)


def test_a_v1_container_sees_its_own_group_as_the_root(read):
    assert read("4:memory:/docker/0abc\n", {"memory": (64 * MIB, 4 * MIB)}) == (64 * MIB, 60 * MIB)


@pytest.mark.parametrize(("step_use", "job_use", "room"), [(8, 60, 4), (32, 40, 0)])
def test_a_step_has_only_what_the_other_steps_leave_of_the_job(read, step_use, job_use, room):
    groups = {"job": (64 * MIB, job_use * MIB), "job/step": (32 * MIB, step_use * MIB), "job/step/task": ("max", 0)}
    assert read("0::/job/step/task\n", groups) == (32 * MIB, room * MIB)


def test_no_limit_leaves_the_machines_ram(read):
    machine, _ = read("", {})
    assert read(f"4:memory:/{JOB}\n", {f"memory/{JOB}": (NO_V1_LIMIT, 0)})[0] == machine < NO_V1_LIMIT
