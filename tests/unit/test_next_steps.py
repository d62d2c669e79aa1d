"""Which message decides, and whether the steps can be followed. Each sample is written here, in its library's words."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import recorded

import convmagic
from convmagic.diagnosis import diagnose
from convmagic.logs import cleaning, tracebacks
from convmagic.logs.reader import read_log
from convmagic.model.evidence import Evidence, Holder, HostMemory, Install
from convmagic.model.messages import Fault
from convmagic.model.units import GIB

NO_DNN = "jaxlib.xla_extension.XlaRuntimeError: FAILED_PRECONDITION: DNN library initialization failed."
BEHIND = "The NVIDIA driver's CUDA version is 12.1 which is older than the ptxas CUDA version (12.6.20)."
FULL = "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 32212254720 bytes."
STALE = "kernel version 550.54.14 does not match DSO version {} -- cannot find working devices"
TORCH_STATUS = "RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"
TENSORFLOW = "Created device /job:localhost/replica:0/task:0/device:GPU:0 with 14000 MB memory:  -> device: 0"


def frames(*places):
    return "Traceback (most recent call last):\n" + "".join(
        f'  File "{file}", line 7, in {name}\n' for file, name in places
    )


def ids(report):
    return [fix.id for fix in report.fixes]


@pytest.mark.parametrize(
    ("log", "causes", "steps"),
    [
        (NO_DNN, "library-mismatch headroom driver", "compare-versions grow-on-demand test-driver"),
        (f"{BEHIND}\n{NO_DNN}", "library-mismatch driver headroom", "compare-versions test-driver grow-on-demand"),
        (
            f"Could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR\n{NO_DNN}",
            "headroom gpu-contention library-mismatch",
            "grow-on-demand find-process compare-versions",
        ),
        (
            "Could not create cudnn handle: CUDNN_STATUS_NOT_INITIALIZED\nPossibly insufficient driver version: 1",
            "driver library-mismatch headroom",
            "test-driver compare-versions grow-on-demand",
        ),
        (f"cudaErrorSymbolNotFound : gone\n{NO_DNN}", "driver library-mismatch", "upgrade-driver compare-versions"),
        (FULL, "out-of-memory pool-too-small fragmentation", "recompute larger-pool no-pool"),
        (f"{TENSORFLOW}\n{FULL}", "gpu-contention out-of-memory", "hide-gpu recompute"),
        (
            "MemoryError: could not get 3 GiB on cuda:1: out of memory",
            "headroom gpu-contention out-of-memory",
            "grow-on-demand find-process shrink",
        ),
        ("ImportError: cannot import name 'x' from 'jaxlib.xla_client'", "library-mismatch", "reinstall"),
        (frames(("/a/site-packages/jax/_src/lib/__init__.py", "f")) + "TypeError: no", "library-mismatch", "reinstall"),
        (
            frames(("/a/site-packages/jax/_src/lib/__init__.py", "f"), ("/lib/python3/pathlib.py", "g"))
            + "TypeError: no",
            "library-mismatch",
            "reinstall",
        ),
        (
            "failed to allocate 1.00TiB (1099511627776 bytes) from device: CUDA_ERROR_OUT_OF_MEMORY",
            "bad-setting",
            "correct-settings",
        ),
        (
            "Caught RuntimeError in pin memory thread for device 0.\nRuntimeError: CUDA error: out of memory",
            "host-memory gpu-contention",
            "no-pinning find-process",
        ),
        ("LLVM compilation error: Cannot allocate memory", "host-memory", "more-ram less-ram shrink"),
        ("Unable to allocate 40 GiB for an array with shape (9,)", "host-memory", "shrink more-ram"),
        ("command terminated with exit code 137", "host-memory", "more-ram less-ram"),
        ("loading:  50%|##  | 1/2 [00:02<00:02,  2.00s/it]Killed", "host-memory", "more-ram less-ram"),
        ("ValueError: this kernel requires compute capability 9.0", "unsupported-gpu", "older-dtype newer-gpu"),
        (
            "failed to alloc 8 bytes unified memory; result: CUDA_ERROR_OUT_OF_MEMORY",
            "bad-setting host-memory",
            "correct-settings more-ram",
        ),
        (
            "nvidia-container-cli: unsatisfied condition: cuda>=12.8",
            "driver library-mismatch",
            "upgrade-driver compare-versions",
        ),
        ("ptxas error: Feature '.bf16' requires .target sm_80 or higher", "unsupported-gpu", "older-dtype newer-gpu"),
        ("slurmstepd: error: Detected 2 oom_kill events in StepId=1.0.", "host-memory", "more-ram less-ram"),
        ("step 12\nrun.sh: line 3:  412 Killed    python train.py\n", "host-memory", "more-ram less-ram"),
        (
            "DataLoader worker (pid 7) is killed by signal: Bus error.",
            "host-memory",
            "more-shared-memory fewer-workers",
        ),
        (STALE.format("550.90.7"), "driver", "reboot host-driver"),
        (STALE.format("570.86.10"), "driver", "host-driver reboot"),
        (STALE.format("550.90.7\nsrun: error: task 0 exited"), "driver", "other-node host-driver"),
    ],
)
def test_the_likeliest_cause_leads_and_each_open_one_has_a_step(log, causes, steps):
    report = convmagic.explain(log)
    assert ([report.cause, *report.findings[0].alternatives], ids(report)[:3]) == (causes.split(), steps.split())


@pytest.mark.parametrize(
    ("log", "step"),
    [
        (f"a.cu:9: f: block: [0,0,0], thread: [3,0,0] Assertion `i < size` failed.\n{TORCH_STATUS}", "find-the-kernel"),
        (f"CUDA error: an illegal memory access was encountered\n{TORCH_STATUS}", "find-the-kernel"),
        ("XlaRuntimeError: RESOURCE_EXHAUSTED: Shared memory size limit exceeded: requested 9", "smaller-blocks"),
        ("XLA:TPU compile permanent error. Ran out of memory in memory space hbm.", "shrink"),
        (f"failed: HIP_ERROR_NoBinaryForGpu\n{NO_DNN}", "check-rocm"),
        ("F0102 03:04:05.000000 7 util.cc:10] Could not load a kernel: hipError_t(98)", "check-rocm"),
        ("torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB.", "shrink"),
        ("RuntimeError: Expected all tensors to be on the same device, but found cuda:0 and cpu!", "same-device"),
        ("NCCL INFO Channel 00\nNCCL WARN Error: failed to extend /dev/shm/nccl-aB to 64 bytes", "more-shared-memory"),
        ("INTERNAL: NCCL operation ncclAllReduce() failed", "nccl-debug"),
        ("slurmstepd: error: *** JOB 1 ON n1 CANCELLED AT noon DUE TO TIME LIMIT ***\nKilled", "more-time"),
        ("has finished its bootstrapping phase.\nDataLoader worker (pid(s) 7) exited unexpectedly", "main-guard"),
        ("step 3\nTerminated", "find-sender"),
    ],
)
def test_a_failure_beside_ours_gets_no_cause_and_one_step(log, step):
    report = convmagic.explain(log)
    assert (report.status, ids(report)) == ("undiagnosed", [step])


@pytest.mark.parametrize(
    "log",
    [
        "RuntimeError: the cuSPARSE plan is stale",
        "F0102 03:04:05.000000 7 some_pass.cc:10] Check failed: shape.ok()",
        "LLVM ERROR: Cannot select: intrinsic",
    ],
)
def test_a_failure_in_unknown_words_leaves_the_set_up_open(log):
    report = convmagic.explain(log)
    assert (report.status, ids(report)) == ("undiagnosed", ["compare-versions", "test-driver"])


def test_a_fault_that_follows_from_ours_does_not_take_its_place():
    assert convmagic.explain(f"{NO_DNN}\nCUDA_ERROR_ILLEGAL_ADDRESS").cause == "library-mismatch"
    killed = convmagic.explain(f"{FULL}\ntraceback : Signal 9 (SIGKILL) received by PID 7")
    assert [finding.cause for finding in killed.findings] == ["out-of-memory"]


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ("slurmstepd: error: Detected 1 oom_kill event", "host-memory"),
        (
            "UNIMPLEMENTED: Can't lower one or more integer convolutions to idioms supported by CuDNN.",
            "unsupported-conv",
        ),
        ("Unknown flag in XLA_FLAGS: --xla_typo", "bad-setting"),
        ("INTERNAL: NCCL operation ncclAllReduce() failed", None),
    ],
)
def test_two_failures_are_both_reported_in_either_order(other, cause):
    for log in (f"{FULL}\n{other}", f"{other}\n{FULL}"):
        assert {finding.cause for finding in convmagic.explain(log).findings} == {"out-of-memory", cause}


def test_one_array_is_told_from_a_programs_temporaries():
    maker = ("/env/site-packages/jax/_src/numpy/array_creation.py", "zeros")
    caller = ("/env/site-packages/jax/_src/pjit.py", "cache_miss")
    buffer = convmagic.explain(frames(("/srv/replay.py", "reset"), maker) + FULL)
    assert "one array of 30 GiB, which reset in replay.py asked for" in buffer.summary
    step = convmagic.explain(frames(("/srv/loop.py", "train"), caller) + FULL)
    assert (ids(buffer)[0], ids(step)[0]) == ("smaller-array", "recompute")
    assert "It was asked for by train in loop.py." in step.findings[0].evidence
    heavy = convmagic.explain(f"{FULL}\n parameter allocation:  60.00GiB\n total allocation:  90.00GiB")
    assert ("XLA plans 90 GiB" in heavy.summary, ids(heavy)[0]) == (True, "smaller-arguments")


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("epoch 1: loss 0.3", "No GPU failure found in this log."),
        ("KeyError: 'label'", "of another kind: KeyError: 'label'"),
        ("FileNotFoundError: no file /data/gpu/cuda.npz", "of another kind"),
        ("Unable to register cuFFT factory: Attempting to register factory for plugin cuFFT", "harmless"),
        (BEHIND, "harmless by itself"),
    ],
)
def test_a_log_with_nothing_of_ours_is_not_called_ok(log, words):
    report = convmagic.explain(log)
    assert (report.status, words in report.summary) == ("ok", True)
    assert repr(report).startswith(f"convmagic: {'not a GPU failure' if 'Error' in log else 'no failure found'}")


def test_every_fault_in_the_table_leads_to_a_step():
    for meaning in Fault.every():
        for framework in ("jax", "torch", "tensorflow"):
            for message in meaning.rows[:1]:
                text = message.text.format_map(Filling()).replace("…", " ")
                report = diagnose(replace(read_log(f"cuda {text} .\n"), framework=framework))
                assert report.status != "ok" and report.fixes, (meaning, framework)


class Filling(dict):
    def __missing__(self, name):
        return {"size": "8 MiB", "libcu": "libcufft.so.11"}.get(name, "8")


@pytest.mark.parametrize(
    ("log", "command"),
    [
        ("torch: libcudnn.so.9: cannot open shared object file", "pip install torch"),
        ("jaxlib: Mismatched PJRT plugin PJRT API version", 'pip install "jax[cuda12]"'),
        (
            "JAX plugin jax_cuda13_plugin version 0.8.0 is installed, but it is not compatible with the installed "
            "jaxlib version 0.7.2, so it will not be used.",
            'pip install "jax[cuda13]==0.7.2"',
        ),
        ("jaxlib version 0.4.30 is newer than and incompatible with jax version 0.3.25.", "==0.4.26"),
        ("Loaded runtime CuDNN library: 9.1.0 but source was compiled with: 9.8.0.", '"nvidia-cudnn-cu12>=9.8.0,<10"'),
    ],
)
def test_the_pip_line_names_the_version_and_upgrades_nothing(log, command):
    lines = convmagic.explain(log).fixes[0].lines
    assert (command in lines, "--upgrade" in lines) == (True, False)


def test_every_bad_flag_is_named_and_the_good_ones_stay():
    evidence = read_log("Unknown flags in XLA_FLAGS: --xla_old=true --xla_older=1 \n------\nAborted")
    pasted = diagnose(evidence)
    assert ("--xla_old=true and --xla_older=1," in pasted.summary, pasted.fixes[0].env) == (True, {})
    flags = {"XLA_FLAGS": "--xla_old=true --xla_good=2 --xla_older=1"}
    assert diagnose(replace(evidence, origin="live", env=flags)).fixes[0].env == {"XLA_FLAGS": "--xla_good=2"}


def test_in_a_container_nobody_is_told_to_reboot():
    evidence = Evidence("check", install=Install(driver_mismatched=True))
    assert [ids(diagnose(replace(evidence, site=site)))[0] for site in (None, "container", "batch-job")] == [
        "reboot",
        "host-driver",
        "other-node",
    ]


def test_a_leak_into_ram_gets_keep_less():
    evidence = replace(read_log("", "Out of memory allocating 1073741824 bytes."), origin="live")
    history = Holder("history", "variable", 10, 10 * GIB, grows=True)
    report = diagnose(replace(evidence, host=HostMemory(12 * GIB, GIB // 2, 11 * GIB), holders=(history,)))
    assert (report.cause, ids(report)[0], report.summary[:13]) == ("host-memory", "keep-less", "history holds")


def test_the_readings_outweigh_the_clues():
    evidence = recorded.evidence("headroom")
    assert diagnose(replace(evidence, messages=read_log(f"{BEHIND}\n{NO_DNN}").messages)).cause == "headroom"


NAMES = st.from_regex(r"[a-z_]{1,8}", fullmatch=True)


@given(st.lists(st.tuples(NAMES, NAMES), max_size=5), st.text(max_size=200))
def test_an_exceptions_own_frames_are_read_whatever_came_before(places, before):
    earlier = frames(("/a/earlier.py", "f")) + "KeyError: 1\n"
    log = f"{before}\n{earlier}{frames(*((f'/home/me/{file}.py', name) for file, name in places))}ValueError: last"
    ending = [*tracebacks.endings(cleaning.clean(log))][-1]
    assert ending.line == "ValueError: last"
    assert [(frame.file, frame.function) for frame in ending.frames] == [(f"{file}.py", name) for file, name in places]


def test_a_fallback_that_failed_too_is_not_said_to_run():
    fallback = "None of the algorithms provided by cuDNN heuristics worked; trying fallback algorithms."
    report = convmagic.explain(f"{fallback}\nAll algorithms tried for %conv failed: <unknown cudnn status: 5003>")
    assert convmagic.explain(fallback).cause == "slow-conv"
    assert [finding.cause for finding in report.findings] == ["headroom"]
    assert report.fixes[2].lines == "convmagic check"


def test_one_array_that_no_gpu_could_hold_is_not_put_down_to_the_fraction():
    refused = "failed to allocate 2.00TiB (2199023255552 bytes) from device: CUDA_ERROR_OUT_OF_MEMORY"
    assert convmagic.explain(f"{refused}\nFailed to allocate request for 2.00TiB").cause == "out-of-memory"


KILLS = [
    "Killed",
    "epoch 2: 10%|# | 1/10 [00:10<01:30, 1.00it/s, loss=0.3]Killed",
    "srun: error: n1: tasks 0-3: Killed",
    "job.sh: line 3: 12345 Killed    accelerate launch train",
    "trainer-1 exited with code 137",
    "ProcessExitedException: process 0 terminated with signal SIGKILL",
    "subprocess.CalledProcessError: Command 'train' died with <Signals.SIGKILL: 9>.",
    "process rank 0 with PID 0 on node n1 exited on signal 9 (Killed).",
    "Child process with PID 7 terminated with code -9. Forcefully terminating all other processes",
    "train.service: Main process exited, code=killed, status=9/KILL",
    "TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.",
    "123.batch  batch  OUT_OF_MEMORY  0:125",
]
CRASHES = [
    "srun: error: n1: task 0: Segmentation fault (core dumped)",
    "Bus error (core dumped)",
    "Program received signal SIGSEGV, Segmentation fault.",
    "Segmentation fault",
    "Floating point exception (core dumped)",
    "Aborted",
    "Fatal Python error: Aborted",
    "terminate called after throwing an instance of 'std::runtime_error'",
    "Process finished with exit code 139 (interrupted by signal 11: SIGSEGV)",
    "Process finished with exit code -1073741819 (0xC0000005)",
    "exitcode  : -6 (pid: 12)",
    "*** SIGABRT received at time=1 on cpu 3 ***",
    "2026-01-02 03:04:05.000000: F some/pass.cc:10] Check failed: ok",
    "The kernel appears to have died. It will restart automatically.",
]
FALLBACKS = [
    "WARNING: no GPU detected, will be using CPU",
    "CUDA is not available. Running on the CPU.",
    "GPU available: False, used: False",
    "No GPU detected. Training will be slow.",
    "[warn] init failed, falling back to CPU",
]
COLLECTORS = [
    "",
    "ERROR 2026-01-02T03:04:05.000000001Z [resource.labels.containerName: job] ",
    "2026-01-02T03:04:05.678Z stderr F ",
    "Jan 02 03:04:05 node7 train.sh[412]: ",
    "[pod/trainer-0/main] ",
    "worker_1  | ",
]


@pytest.mark.parametrize("before", COLLECTORS)
def test_a_dead_job_is_never_ok_whoever_says_so(before):
    def verdict(line):
        report = convmagic.explain(f"{before}step 1\n{before}{line}\n")
        return report.fixes and report.label

    for lines, label in ((KILLS, "host-memory"), (CRASHES, "undiagnosed"), (FALLBACKS, "library-missing")):
        assert {line: verdict(line) for line in lines} == dict.fromkeys(lines, label)
    assert verdict("RuntimeError: the cuSPARSE plan is stale") == verdict("cuFFT plan creation failed") == "undiagnosed"


@pytest.mark.parametrize("line", ["[1]+  Killed    nohup python train.py", "[1]    12345 killed     python train.py"])
def test_so_is_a_kill_in_the_background(line):
    assert convmagic.explain(f"step 1\n{line}\n").cause == "host-memory"


PLAN = "W hlo_rematerialization.cc:1] Can't reduce memory use below 9GiB by rematerialization; only reduced to 12.00GiB"


@pytest.mark.parametrize(
    ("log", "has_failed"),
    [
        (f"{PLAN}\nwrote the model, took 31 s", False),
        (PLAN, True),
        (f"{FULL}\nretrying with a batch of 8\nstep 1 loss 0.9", False),
        (f"try 1\ncaught {FULL}\nstep 1 loss 0.9", False),
        (f"{FULL}\nstep 1 loss 0.9\nstep 2 loss 0.8\ntraining finished", False),
        (f"{FULL}\nretrying with 8\nstep 1 loss 0.9\n{FULL}", True),
        (f"{FULL}\nretrying with 8\nstep 1 loss 0.9\nKilled", True),
        (f"{frames(('a.py', 'f'))}{FULL}\nstep 1 loss 0.9\nstep 2 loss 0.8\nJob finished", True),
        (f"{FULL}\nwandb: Network error (ConnectionError), entering retry loop.\nwandb: loss 0.3", True),
        (f"{FULL}\nSaving at step 200\nFinished saving at step 200\nDeleted step 100", True),
        (f"{FULL}\nAttempt 1 failed, retrying\nResuming from step 200", True),
        (f"step 1 loss 0.9\n{FULL}\nepoch 1:  0%|  | 0/9 [00:03<?, ?it/s]\nwandb: run finished", True),
        (f"Could not predict x. {FULL}\nDone", True),
        ("No GPU/TPU found, falling back to CPU.\nstep 1 loss 0.9\nstep 2 loss 0.8\ndone", True),
    ],
)
def test_a_job_that_got_over_its_trouble_has_not_failed(log, has_failed):
    report = convmagic.explain(log)
    assert (report.status != "ok", "went on" in report.summary) == (has_failed, not has_failed)


def test_a_name_that_a_library_misses_in_jax_is_a_mismatch_and_the_users_own_slip_is_not():
    error = "AttributeError: module 'jax' has no attribute 'linear_util'"
    report = convmagic.explain(frames(("a.py", "f"), ("/e/site-packages/haiku/_src/dot.py", "g")) + error)
    assert (report.cause, "haiku" in report.fixes[0].title) == ("library-mismatch", True)
    assert convmagic.explain(frames(("/home/me/a.py", "f")) + error).status == "ok"


@pytest.mark.parametrize(
    "log",
    [
        "AttributeError: 'jaxlib._jax.ArrayImpl' object has no attribute 'append'",
        frames(("/a/site-packages/jax/_src/api.py", "f")) + "AttributeError: 'jaxlib._jax.PjitFunction' has no 'apply'",
        "NameError: name 'use_gpu' is not defined",
        "KeyError: 'gpu'",
        "ValueError: no barracuda in slides.pptx",
        "ValueError: the tokenizer requires en_core_web_sm_30",
        "n1:7:7 [0] NCCL INFO Allocated 64 bytes of shared memory in /dev/shm/nccl-aBcDeF",
        '"OOMKilled": false,',
        "gpu 0: test error 0.12",
        "Process finished with exit code 0",
        "step 4 on GPU 9, signal to noise 11",
        "The operator aten::x is not supported on the MPS backend and will fall back to run on the CPU.",
        'print("no GPU found, using the CPU")',
        "Aborted!",
        "tensorflow: Cannot dlopen some GPU libraries.\ndevices: [CudaDevice(id=0)]\nstep 1 loss 0.9",
        "on exit code 137 we requeue",
        "killed\n12 killed in episode 3\nSegmentation faults seen: 0",
    ],
)
def test_words_of_ours_in_other_trouble_raise_no_alarm(log):
    assert convmagic.explain(log).status == "ok"


def test_an_attribute_that_jax_itself_misses_in_jaxlib_is_a_mismatch():
    for log in (
        "AttributeError: module 'jaxlib.xla_client' has no attribute 'x'",
        frames(("/a/site-packages/jax/_src/compiler.py", "f")) + "AttributeError: 'jaxlib._jax.Options' has no 'x'",
    ):
        assert convmagic.explain(log).cause == "library-mismatch"
