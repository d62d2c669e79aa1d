"""Evidence from the failures in tests/recorded/, built from the readings that were taken at the time."""

import json
from collections import Counter
from dataclasses import replace

from convmagic.logs.convs import hlo, matching, stablehlo
from convmagic.logs.reader import read_log
from convmagic.model.evidence import Gpu, Holder, Process
from convmagic.model.messages import PoolFull
from convmagic.probes.frameworks import pool_from_stats
from convmagic.probes.program import same_size
from support.fake_gpu import RECORDED


def case(name):
    return json.loads((RECORDED / name / "case.json").read_text())


def log(name):
    return (RECORDED / name / "output.log").read_text()


def evidence(name, **gpu_changes):
    recorded = case(name)
    facts = recorded["facts"]
    read = read_log(log(name).partition("Traceback (most recent call last)")[0], facts["exception"]["message"])
    torch = facts.get("torch_memory", {})
    gpu = Gpu(
        ordinal=0,
        name=facts["gpu"],
        **{key: facts["nvml_memory"][key] for key in ("total", "reserved", "free")},
        own=sum(process["used"] for process in facts["nvml_processes"] if process["is_this_process"]),
        others=tuple(
            Process(100 + i, "python other.py", process["used"])
            for i, process in enumerate(facts["nvml_processes"])
            if not process["is_this_process"]
        ),
        pool=pool_from_stats(facts["jax_memory_stats"]),
        torch_reserved=torch.get("reserved"),
        torch_allocated=torch.get("allocated"),
    )
    request = message.size if (message := read.message(PoolFull)) else None
    # The recordings list arrays without names, so those of one size stand for one variable.
    holders = tuple(
        Holder("arrays", "variable", count, size * count, count if same_size(size, request) else 0)
        for size, count in Counter(size for size, _ in facts["jax_live_arrays"]).items()
    )
    program = []
    for file, parser in (("program.mlir", stablehlo), ("executable.hlo", hlo)):
        if (RECORDED / name / file).exists():
            program = parser.convs_in_module((RECORDED / name / file).read_text())
    return replace(
        read,
        origin="live",
        convs=matching.failing_first(matching.mark_failures(program, read.convs)),
        gpus=(replace(gpu, **gpu_changes),),
        holders=holders,
        env=recorded["env"],
        jax_version=facts["packages"]["jax"],
    )
