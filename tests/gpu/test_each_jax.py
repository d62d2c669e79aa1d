"""The common failures and their first fixes: the part of the suite to run on each JAX version."""

import json
import subprocess
from importlib.metadata import version

import pytest
from support.gpu_cells import PRELUDE, TRAIN, assert_training_convs
from support.kernel import widget_of
from support.results import save

from convmagic.model.units import release

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(120)]
can_die = pytest.mark.skipif(release(version("jax")) < (0, 11), reason="this JAX raises an error instead")

TAKE_POOL = """\
import jax, numpy as np
conv = jax.jit(lambda x, w: jax.lax.conv(x, w, (1, 1), "SAME"))
x, w = jax.block_until_ready(jax.device_put((np.ones((2, 4, 8, 8), "f4"), np.ones((4, 4, 3, 3), "f4"))))
"""
CONV = "conv(x, w).block_until_ready();"
IMAGES = "images, filters = jnp.ones((32, 256, 256, 4)), jnp.ones((1, 1, 4, 64))  # their conv makes 512 MiB\n"
IMAGE_OPERANDS = ["f32[32,256,256,4]", "f32[1,1,4,64]"]


def outcome(kernel, code):
    cell = kernel.cells[kernel.start(code)]
    kernel.until(lambda: cell.reply or not kernel.manager.is_alive(), 60)
    stopped = "convmagic stopped" in str(cell.reply and cell.reply.get("evalue"))
    return "stopped" if stopped else cell.status or "died"


def first_fix_cures(scenario, cell, cause, fix):
    report = scenario.fails(cell, cause)
    assert report["fixes"][0]["id"] == fix
    scenario.kernel.fix(fix)
    scenario.kernel.ok(cell)
    scenario.note("the cell runs")


def test_headroom(scenario, neighbour, usable):
    kernel = scenario.start()
    kernel.ok(TAKE_POOL)
    neighbour(leave_mib=2)
    report = scenario.fails(TRAIN, "headroom")
    assert_training_convs(report)
    parts = {row["part"]: row["bytes"] for row in report["memory"]}
    assert sum(row["bytes"] for row in report["memory"]) - usable == pytest.approx(parts["driver"], abs=2**26)
    assert 200 * 2**20 < parts["context"] < 2**31
    uuids, has_context = kernel.seam("cuda_readings()")
    assert (uuids[:4], has_context) == ("GPU-", True)
    card = widget_of(next(cell for cell in reversed(kernel.cells.values()) if cell.cards))
    kernel.restart_with(lambda: kernel.click(card, f"fix:{report['fixes'][0]['id']}"))
    scenario.runs_at_full_speed()


def test_contention(scenario, neighbour):
    process = neighbour(leave_mib=700)
    scenario.start()
    report = scenario.fails(TRAIN, "gpu-contention")
    assert_training_convs(report)
    assert f"neighbour.py, PID {process.pid}" in report["findings"][0]["summary"]
    assert report["fixes"][0]["lines"] == f"kill {process.pid}"
    assert not any(fix["restart"] for fix in report["fixes"])
    subprocess.run(report["fixes"][0]["lines"], shell=True, check=True)
    process.wait()
    if "restart the kernel" in report["fixes"][0]["change"]:
        scenario.start()
    scenario.runs_at_full_speed()


@pytest.mark.parametrize("preallocate", ["true", "false"])
def test_pool_too_small(scenario, usable, preallocate):
    scenario.start(XLA_PYTHON_CLIENT_PREALLOCATE=preallocate)
    cell = PRELUDE.format(usable=usable) + "dataset = block(0.5)\nblock(0.35);"
    first_fix_cures(scenario, cell, "pool-too-small", "larger-pool")
    assert scenario.report["arrays"][0]["name"] == "dataset"


def test_leak(scenario, usable):
    scenario.start().ok(PRELUDE.format(usable=usable) + IMAGES)
    loop = "history = []\nfor _ in range(400):\n    history.append(widen(images, filters).block_until_ready())"
    report = scenario.fails(loop, "out-of-memory")
    assert report["findings"][0]["summary"].startswith("history holds")
    assert (report["fixes"][0]["id"], report["convs"][0]["operands"]) == ("keep-less", IMAGE_OPERANDS)
    scenario.note("names `history`")


def test_holes(scenario, usable):
    scenario.start()
    cell = PRELUDE.format(usable=usable) + "kept = [block(0.06) for _ in range(12)][1::2]\nblock(0.3);"
    first_fix_cures(scenario, cell, "fragmentation", "cuda-async")
    pool = scenario.kernel.seam("pool_reading()")
    assert pool["in_use"] < pool["size"] == pytest.approx(usable * 0.75, rel=0.05)


@pytest.mark.skipif(release(version("jax")) >= (0, 12, 1), reason="this JAX runs it")
def test_regions(scenario, usable):
    scenario.start(XLA_PYTHON_CLIENT_PREALLOCATE="false")
    cell = PRELUDE.format(usable=usable) + "for share in (0.12, 0.22, 0.3, 0.6):\n    block(share)"
    first_fix_cures(scenario, cell, "fragmentation", "preallocate")


def test_inline_jit(scenario, usable):
    kernel = scenario.start(XLA_PYTHON_CLIENT_MEM_FRACTION=f"{4.25 * 2**30 / usable:.4f}")
    kernel.ok(PRELUDE.format(usable=usable) + IMAGES)
    call = "jax.jit(lambda x, w: widen(x, w))(images, filters).block_until_ready()"
    report = scenario.fails(f"kept = []\nwhile True:\n    kept.append({call})", "out-of-memory")
    assert [conv["operands"] for conv in report["convs"]] == [IMAGE_OPERANDS]
    scenario.note("shows the conv")


@can_die
def test_programs_that_run_with_no_room_for_cudnn_are_not_stopped(start_kernel, neighbour):
    kernel = start_kernel(CUDA_VISIBLE_DEVICES="0")
    kernel.ok(TAKE_POOL)
    process = neighbour(leave_mib=10)
    kernel.ok("(x * 2 + 1).block_until_ready();")
    kernel.ok("jax.jit(lambda x, w: jax.lax.cond(True, lambda: x, lambda: conv(x, w)))(x, w).block_until_ready();")
    kernel.ok("jax.jit(lambda x, w: jax.numpy.where(False, conv(x, w), x))(x, w).block_until_ready();")
    kernel.ok("conv(*jax.device_put((x, w), jax.devices('cpu')[0])).block_until_ready();")
    kernel.ok("%convcheck conv(x, w)")
    assert kernel.report()["cause"] == "headroom"
    assert outcome(kernel, CONV) == "stopped"
    process.communicate()
    kernel.ok(CONV)
    neighbour(leave_mib=10)
    kernel.ok("conv(np.ones((3, 4, 8, 8), 'f4'), w).block_until_ready();")


@can_die
def test_the_guard_stops_only_what_fails_without_it(start_kernel, neighbour):
    def with_room(mib, load):
        kernel = start_kernel(load=load, CUDA_VISIBLE_DEVICES="0")
        kernel.ok(TAKE_POOL)
        process = neighbour(leave_mib=mib)
        result = outcome(kernel, CONV)
        kernel.manager.shutdown_kernel(now=True)
        process.communicate()
        return result

    guarded = {}
    for mib in range(16, 40, 2):
        guarded[mib] = with_room(mib, load=True)
        if guarded[mib] == "ok":
            break
    last_stop = max(room for room, result in guarded.items() if result == "stopped")
    unguarded = {room: with_room(room, load=False) for room in {last_stop, mib - 2}}
    save("room.json", json.dumps({"guarded": guarded, "unguarded": unguarded}))
    assert guarded[mib] == "ok"
    assert "died" not in guarded.values()
    assert "ok" not in unguarded.values()


@can_die
def test_death(scenario, neighbour):
    kernel = scenario.start()
    kernel.ok(TAKE_POOL + "from support import seams; seams.skip_cudnn_trial()")
    neighbour(leave_mib=16)
    assert outcome(kernel, TRAIN) == "died"
    kernel.manager.restart_kernel(now=True)
    kernel.client.wait_for_ready(60)
    kernel.ok("%load_ext convmagic")
    report = scenario.explains("headroom")
    assert_training_convs(report)
    assert "no restart" in kernel.ok(f"%convcheck --fix {report['fixes'][0]['id']}").stream("stdout")
    scenario.runs_at_full_speed()
