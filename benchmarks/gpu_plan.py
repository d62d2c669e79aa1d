"""Fits a case of models.py into 11 GiB with XLA's compiler for an H100, on a machine that has no GPU.

    pip install --no-deps jax-cuda13-plugin jax-cuda13-pjrt nvidia-cuda-nvcc nvidia-nvvm  # of your JAX's version
    python benchmarks/gpu_plan.py resnet50 1031

For each version that XLA is asked about, it prints the account's temporaries beside XLA's, and the kinds of conv that
XLA has recognised. XLA_FLAGS=--xla_dump_to=FOLDER shows which buffers make a difference.
"""

import importlib.util
import os
import re
import sys
from collections import Counter
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from unittest import mock

CUDA = Path(importlib.util.find_spec("nvidia").submodule_search_locations[0]) / "cu13"
FLAGS = f"--xla_gpu_cuda_data_dir={CUDA} --xla_gpu_enable_triton_gemm=false --xla_gpu_autotune_level=0"
H100 = """
    platform_name: "CUDA" dnn_version_info { major: 9 minor: 19 }
    gpu_device_info {
        cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES } runtime_version: "13.0.0"
        core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 threads_per_warp: 32 threads_per_core_limit: 2048
        threads_per_block_limit: 1024 block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        registers_per_core_limit: 65536 registers_per_block_limit: 65536 shared_memory_per_core: 233472
        shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 l2_cache_size: 52428800
        device_memory_size: 84942979072 memory_bandwidth: 3352320000000 dnn_version: "9.19.0"
    }
"""


def main(name, size):
    import jax
    from fit import POOL
    from jax.experimental import topologies
    from models import CASES
    from support.programs import call_of

    from convmagic.steps.account import account
    from convmagic.steps.fitting import budget_within
    from convmagic.steps.need import XlaPlan
    from convmagic.steps.running import run
    from convmagic.steps.search import as_written, search

    (gpu,) = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1").devices
    there = partial(jax.ShapeDtypeStruct, sharding=jax.sharding.SingleDeviceSharding(gpu))

    def ask_xla(program, on_gpu):
        compiled = (
            jax.jit(partial(run, program)).lower(*(there(v.shape, v.aval.dtype) for v in program.inputs)).compile()
        )
        usage, temporary, plan = account(program), compiled.memory_analysis().temp_size_in_bytes, Future()
        convs = dict(Counter(re.findall(r'target="__cudnn\$conv(\w+)', compiled.as_text())))
        print(f"account {(usage.peak - usage.fixed()) / 2**30:.2f} GiB, XLA {temporary / 2**30:.2f} GiB, {convs}")
        plan.set_result(XlaPlan(usage.fixed(), temporary))
        return plan

    case = CASES[name]()
    function = jax.value_and_grad(case.function) if case.trains else case.function
    call = call_of(function, jax.eval_shape(case.parameters), case.data(int(size)))
    with mock.patch.object(call, "ask_xla", ask_xla), mock.patch("jax.default_backend", lambda: "gpu"):
        version = search(call, as_written(call, True), budget_within(POOL), asks_xla=True)
    print(f"It needs {version.need.total() / 2**30:.2f} GiB, and {version.description}, for {version.cost}.")


if __name__ == "__main__":
    os.environ |= {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": f"{FLAGS} {os.environ.get('XLA_FLAGS', '')}"}
    main(*sys.argv[1:])
