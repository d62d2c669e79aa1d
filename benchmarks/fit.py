"""Measures `convmagic.fit` on a GPU whose pool is cut to 11 GiB. docs/performance.md has the figures.

    python benchmarks/fit.py vit resnet50       # or no name, for every case in models.py
    python benchmarks/fit.py --profile vit      # also lists the slowest kernels; --fitted or --plain times one side
    python benchmarks/fit.py --exact vit        # compares results instead, at the highest matmul precision
    python benchmarks/fit.py --check vit        # times a check, and tries the batch that it suggests
    python benchmarks/fit.py --dry vit          # only plans, and needs no GPU

Each measurement has a process of its own, which notes its stages on standard error. Each case prints one JSON line.
With --jobs, cases are prepared side by side and take turns on the GPU: sharing it, XLA would choose slow kernels.
"""

import argparse
import contextlib
import faulthandler
import fcntl
import importlib
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))
POOL = 11 * 2**30
COMFORTABLE = 0.6  # of the largest size that leaves cuDNN room: where a step as written is timed
TIMED = ("fitted", "plain")


@contextlib.contextmanager
def the_gpu_alone(limit):
    fcntl.flock(lock := os.open(tempfile.gettempdir(), os.O_RDONLY), fcntl.LOCK_EX)
    faulthandler.dump_traceback_later(limit, exit=True)
    yield
    faulthandler.cancel_dump_traceback_later()
    os.close(lock)


def slowest_kernels(run):
    """Milliseconds, by XLA's name for the operation."""
    import jax

    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(run())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    lines = (line for plane in profile.planes if "GPU" in plane.name for line in plane.lines if "Stream" in line.name)
    found = Counter()
    for event in (event for line in lines for event in line.events):
        found[f"{dict(event.stats).get('hlo_op')} {event.name[:60]}"] += event.duration_ns / 1e6
    return {"all": round(found.total(), 1)} | {name: round(ms, 1) for name, ms in found.most_common(20)}


def measure(name, mode, limit, profile):
    import jax
    import numpy as np
    from models import CASES, OVER_A_BATCH
    from support.programs import call_of

    import convmagic
    from convmagic.steps.search import as_written, search

    def note(stage):
        print(f"{name}, {time.perf_counter() - start:.0f} s: {stage}", file=sys.stderr, flush=True)

    start = time.perf_counter()
    # Only what is timed is tuned. Level 2 chooses among the same kernels as the default, without comparing results.
    jit = partial(jax.jit, compiler_options={"xla_gpu_autotune_level": 2} if mode in TIMED else None)
    case = CASES[name]()
    params = jax.eval_shape(case.parameters) if mode == "dry" else case.parameters()
    function = jax.value_and_grad(case.function) if case.trains else case.function

    @cache
    def drawing(size):
        def draw(s, key):
            return jax.random.randint(key, s.shape, 0, 10) if s.dtype == "int32" else jax.random.normal(key, s.shape)

        shapes, tree = jax.tree.flatten(case.data(size))
        return jax.jit(lambda: tree.unflatten([draw(s, jax.random.key(n)) for n, s in enumerate(shapes)]))

    def data(size):
        return jax.block_until_ready(drawing(size)())

    def call(size):
        return call_of(function, params, case.data(size))

    def rounded(size):
        return max(round(size / case.step), 1) * case.step

    def first_call(step, size):
        given, began = data(size), time.perf_counter()
        note(f"first call at {size}")
        jax.block_until_ready(step(params, given))
        return round(time.perf_counter() - began, 1)

    def runs(size):
        try:
            return bool(first_call(jax.jit(function), size))
        except (ValueError, jax.errors.JaxRuntimeError):
            return False

    def by_hand(count):
        """Accumulation over that many microbatches, or for inference a `lax.map`."""

        def step(params, given):
            parts = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), given)
            if not (case.trains or name == "clipped"):
                return jax.lax.map(lambda part: function(params, part), parts)

            def add(total, part):
                return jax.tree.map(lambda a, b: a + b / count, total, function(params, part)), None

            shapes = jax.eval_shape(function, params, jax.tree.map(lambda x: x[0], parts))
            return jax.lax.scan(add, jax.tree.map(jax.numpy.zeros_like, shapes), parts)[0]

        return jit(step)

    if mode == "check":
        given, began = data(case.small), time.perf_counter()
        largest = convmagic.plan(step := jax.jit(function), params, given).evidence.plan.batch.largest
        share = (time.perf_counter() - began) / first_call(step, case.small)
        found = {"check": round(share, 2), "suggested": largest, "runs": runs(largest)}
        return found | {"so does 1/0.85 of it": runs(math.ceil(largest / 0.85))}

    if mode == "exact":
        need = as_written(call(case.small), True).need
        budget = need.account.fixed() + (need.total() - need.account.fixed()) // 4
        given = data(case.small)
        with jax.default_matmul_precision("highest"):
            steps = {"whole": jax.jit(function), "error": convmagic.fit(jax.jit(function), budget)}
            steps |= {"by_hand": by_hand(4)} if name in OVER_A_BATCH else {}
            lowered = {key: step.lower(params, given) for key, step in steps.items()}
            assert lowered["error"].as_text() != lowered["whole"].as_text()
            compiled = {key: own.compile() for key, own in lowered.items()}
            with the_gpu_alone(limit):
                results = jax.block_until_ready({key: own(params, given) for key, own in compiled.items()})
                nudged = jax.tree.map(lambda x: x * (1 + 2.0**-23) if x.dtype == "float32" else x, given)
                results["last_digit"] = compiled["whole"](params, nudged)  # how much rounding alone can do
            whole = results.pop("whole")
            if name == "vae":  # two tiles that overlap by a third of the image, blended as diffusers does
                top, bottom = (np.asarray(jax.jit(function)(params, given[:, a : a + 32])) for a in (0, 16))
                ramp = np.linspace(0, 1, 128)[:, None, None]
                blend = top[:, 128:] * (1 - ramp) + bottom[:, :128] * ramp
                results["by_hand"] = np.concatenate([top[:, :128], blend, bottom[:, 128:]], 1)

        def flat(tree):
            return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree[1] if case.trains else tree)]).astype("f8")

        return {
            key: float(np.linalg.norm(flat(own) - flat(whole)) / np.linalg.norm(flat(whole)))
            for key, own in results.items()
        }

    # The largest size as written is where XLA's own plan fills the pool.
    size = case.small
    for asks_xla in (False, False, False, *[True] * (mode != "dry")):
        need = as_written(own := call(rounded(size)), True).need
        need = need.confirmed(own.ask_xla(own.program, True).result()) if asks_xla else need
        weights = sum(x.size * 4 for x in jax.tree.leaves(params)) * (1 + case.trains)
        size = rounded(size) * ((POOL - weights) / (need.planned() - weights)) ** (1 / case.power)
        each = (need.account.fixed() - weights) / (need.planned() - weights)  # of the pool, for data and results
    times = min(case.goal, 0.5 / max(each, 1e-9))
    large = math.ceil(size * times ** (1 / case.power) / case.step) * case.step
    usual = rounded(size * (COMFORTABLE * need.planned() / need.total()) ** (1 / case.power))
    usual -= usual % 8 * (usual > 32)
    found = {"largest": int(size), "fitted": large, "times": round((large / size) ** case.power, 1)}
    if mode == "dry":
        own, began = call(large), time.perf_counter()
        version = search(own, as_written(own, True), POOL, asks_xla=False)
        found |= {"GiB": round(version.need.total() / 2**30, 2), "work": round(version.work, 2)}
        return found | {"seconds": round(time.perf_counter() - began, 1), "how": version.description}

    def unit_time(step, size):
        given, seconds = data(size), []
        while sum(seconds) < 0.4:
            began = time.perf_counter()
            jax.block_until_ready(step(params, given))
            seconds.append(time.perf_counter() - began)
        return min(seconds) / size**case.power

    step, size = (convmagic.fit(jit(function)), large) if mode == "fitted" else (jit(function), usual)
    given, began = data(size), time.perf_counter()
    step.lower(params, given)  # the part of a first call that leaves the GPU alone. The call finds it done.
    planning, given = time.perf_counter() - began, None
    note(f"{found}, planned in {planning:.1f} s")
    with the_gpu_alone(limit):
        times = {mode: {"first call": round(planning + first_call(step, size), 1), "each": unit_time(step, size)}}
        stats = jax.devices()[0].memory_stats() or {}
        note(times | {key: round(stats[key] / 2**30, 2) for key in stats if key.endswith("in_use")})
        if profile:
            note(slowest_kernels(partial(step, params, data(size))))
    if mode == "plain" and name in OVER_A_BATCH:  # its convs are tuned already
        size = large // usual * usual
        step = by_hand(large // usual).lower(params, case.data(size)).compile()
        drawing(size).lower().compile()
        with the_gpu_alone(limit):
            note(times := times | {"by_hand": {"each": min(unit_time(step, size) for _ in range(2))}})
    return {"sizes": found} | times


def in_a_process(name, mode, options):
    env = dict(os.environ)
    if mode != "dry":
        query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
        share = POOL / 2**20 / (int(subprocess.check_output(query)) - 500)
        flags = "--xla_gpu_autotune_level=0 " * (mode != "check") + env.get("XLA_FLAGS", "")
        env |= {"JAX_PLATFORMS": "cuda", "XLA_FLAGS": flags}
        if mode == "plain":  # with room to spare it has its best kernels
            env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        else:
            env["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{share:.4f}"
    command = [sys.executable, __file__, "--here", name, f"--limit={options.limit}", f"--{mode}"]
    command += ["--profile"] * options.profile
    return json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE).stdout or "{}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--limit", type=int, default=600, help="seconds, after which a case's timing is given up")
    parser.add_argument("--here", action="store_true", help="measure one case in this process, with its settings")
    parser.add_argument("--profile", action="store_true")
    for mode in (*TIMED, "exact", "check", "dry"):
        parser.add_argument(f"--{mode}", dest="modes", action="append_const", const=mode)
    options = parser.parse_args()
    if options.here:
        print(json.dumps(measure(options.names[0], options.modes[0], options.limit, options.profile)))
        return

    def report(name):
        found = {"name": name}
        for mode in options.modes or TIMED:
            found |= in_a_process(name, mode, options)
        if "plain" in found:
            timed = (key for key in ("fitted", "by_hand") if key in found)
            found["time"] = {key: round(found[key]["each"] / found["plain"]["each"], 2) for key in timed}
        print(json.dumps(found), flush=True)

    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(report, options.names or importlib.import_module("models").CASES))


if __name__ == "__main__":
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # the parent needs only the cases' names
    main()
