"""Runs the call check and `fit` against XLA's compiler for an H100 with an 11 GiB pool, on a machine with no GPU.

    pip install "jax[cuda13]==0.11.2" flax optax .
    python benchmarks/no_device.py check:resnet50:64 plain:resnet50:195 fit:resnet50:326

`check` gives the suggested batch and XLA's plan for it, `plain` the plan of the step as it is written, and `fit`
that of the fitted step. A plan is what a real call would get, XLA's own squeezing included, but without autotuning.
"""

import json
import os
import sys
import time
import warnings

import jax
from jax.experimental import topologies
from models import host_batch, training

import convmagic
from convmagic.model.evidence import Gpu, Pool
from convmagic.planning.need import ask_xla
from convmagic.probes import gpus

GIB = 2**30
POOL, TOTAL = 11 * GIB, 79 * GIB
# With no device, XLA takes the pool to be 80% of the memory that is described.
H100 = f"""
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" dnn_version_info {{ major: 9 minor: 19 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 }} device_memory_size: {POOL * 100 // 80} memory_bandwidth: 3352320000000
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}}"""


def pretend_to_have_a_gpu():
    """Returns the sharding that puts an array on it."""
    jax.config.update("jax_platforms", "cpu")
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{POOL / TOTAL:.6f}"
    pool = Pool(0, 0, POOL, POOL, POOL)
    gpus.read_gpus = lambda: (Gpu(0, "H100", None, TOTAL, 0, TOTAL - POOL, POOL, pool=pool, capability="9.0"),)
    jax.default_backend = lambda: "gpu"
    devices = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices
    return jax.sharding.NamedSharding(jax.sharding.Mesh(devices, "gpu"), jax.sharding.PartitionSpec())


def measure(what, name, size, sharding):
    step, state = training(name)

    def placed(shape, dtype):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    def arguments(size):
        batch = {key: placed((size, *one.shape[1:]), one.dtype) for key, one in host_batch(name, 1).items()}
        return jax.tree.map(lambda a: placed(a.shape, a.dtype), state), batch

    def planned(step, size):
        return round(sum(ask_xla(step.lower(*arguments(size)), on_gpu=True, squeezed=True)) / GIB, 2)

    if what == "check":
        plan = convmagic.plan(step, *arguments(size)).to_dict()["plan"]
        suggested = plan["batch"]["largest"]
        return {"suggested": suggested, "GiB": planned(step, suggested), "said": plan["caveats"]}
    with warnings.catch_warnings(record=True) as said:
        gib = planned(convmagic.fit(step) if what == "fit" else step, size)
    return {"GiB": gib, "said": [str(warning.message)[:100] for warning in said]}


def main():
    sharding = pretend_to_have_a_gpu()
    for argument in sys.argv[1:]:
        (what, name, size), start = argument.split(":"), time.time()
        figures = measure(what, name, int(size), sharding)
        print(argument, json.dumps(figures | {"s": round(time.time() - start)}), flush=True)


if __name__ == "__main__":
    main()
