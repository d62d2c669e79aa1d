"""A bug report holds what a maintainer needs, and nothing of whoever sends it."""

import random
from dataclasses import replace

import pytest
from support import recorded

import convmagic
from convmagic.diagnosis import diagnose
from convmagic.logs.redacting import without_locations
from convmagic.model.evidence import Assignment, CudnnCopy, Install, Place, Process
from convmagic.watching.bug_report import bug_report

pytestmark = pytest.mark.each_python

XLA = "E0102 03:04:05.000000      77 some_file.cc:10] "
OOM = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1.50GiB."
ERROR = "jaxlib.xla_extension.XlaRuntimeError: "
# Each @ becomes a private word, and each @@ one and an at sign.
PLANTED = [
    "+ export API_KEY=@",
    "(base) @@@:~/@$ python train.py --user @",
    "@:12:34 [0] NCCL INFO Using eth0",
    "@:12:34 [0] init.cc:9 NCCL WARN Connect to @3<4000> failed",
    f"[@] @ {OOM} user=@",
    f"@{OOM}|@",
    f"@ 10%|#| {XLA}Could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR",
    f"{XLA}a list:\n  @ is next\n@ saw CUDA_ERROR_UNKNOWN",
    f"{XLA}retrieving CUDA diagnostic information for host: @\n{XLA}hostname: @",
    f"{XLA}Could not load dynamic library 'libcudnn.so.8'; LD_LIBRARY_PATH: /@/@:/usr/local/cuda/lib64:~@/lib:@/@",
    f"{XLA}Cannot reach @:8476, @.@.edu, [fe80::12:ab]:80, 10.20.30.40:99 or gs://@/@ from @17",
    f"{XLA}Unknown flag in XLA_FLAGS: --xla_dump=/@/@.@",
    f"{ERROR}INTERNAL: libdevice not found at C:\\Users\\@ @\\libdevice.10.bc, \\\\@\\@ or https://@:@@@.io/?s=@",
    f"{ERROR}INTERNAL: CpuCallback error: KeyError: @",
    'Traceback (most recent call last):\n  File "/@/@ @/a.py", line 1, in f\n    login("@")\nValueError: no @',
    '  File "@/@/a.py", line 1, in f\n    y = F.conv2d(@, w)  # @\nRuntimeError: @ has failed: CUDA out of memory',
    '  File "/@/site-packages/requests/a.py", line 1, in get\nrequests.HTTPError: 401 for @',
    "Cell In[3], line 2\n      1 key = '@'\n----> 2 f('@')\nFile ~/@/a.py:7, in f(key='@')\n----> 7 g(@)",
    "/content/My Drive/@/a.py in f(key='@')\n<ipython-input-3-abc> in <cell line: 1>()\n----> 1 f('@')",
    "Cell In[3], line 2\n      4 except torch.cuda.OutOfMemoryError: notify('@')",
    "INFO retry after torch.OutOfMemoryError: dataset=@",
    "tensorflow.python.framework.errors_impl.InvalidArgumentError: ValueError: bad record @",
    "RuntimeError: cuda is upset with @",
    "@.sh: line 3: 12 Segmentation fault python @.py",
    '  File "a.py", line 1, in f\n    net(x)  # @\nRuntimeError: Given groups=1, weight of size [8, 3, 3, 3], '
    "expected input[2, 1, 8, 8] to have 3 channels, but got 1 channels instead",
    "libcudnn is at @, says @ to @: undefined symbol",
    "/@/site-packages/torch/a.py:1: UserWarning: no /@/@\n/@/a.py:1: UserWarning: @",
]


def planted(text):
    return text.replace("@@", "@\0").replace("@", "zqx").replace("\0", "@")


@pytest.mark.parametrize("lines", PLANTED)
def test_nothing_private_gets_in(lines):
    for log in (planted(lines), f"{planted(lines)}\n{OOM}"):
        text = bug_report(convmagic.explain(log))
        assert not [private for private in ("zqx", "fe80", "10.20") if private in text], text


def test_nor_whatever_surrounds_it():
    chance = random.Random(0)
    for _ in range(40):
        prefix = chance.choice(["", "[rank1]: ", "> ", "zqx-1  | ", "\x1b[31m", "2026-01-02T03:04:05Z "])
        lines = planted("\n".join(chance.sample(PLANTED, 6))).split("\n")
        log = chance.choice([str, repr])("\n".join(prefix + line for line in lines))
        assert "zqx" not in bug_report(convmagic.explain(log)), log


def test_nor_from_this_machine(monkeypatch):
    monkeypatch.setattr("platform.node", lambda: "zqxbox.lab")
    monkeypatch.setattr("getpass.getuser", lambda: "zqxuser")
    copy = CudnnCopy("/zqx/zqx/cuda/lib64", "8.1.0", "LD_LIBRARY_PATH")
    evidence = replace(
        recorded.evidence("neighbour", others=(Process(9, "python zqx.py", 139 * 2**30),)),
        env={
            "XLA_FLAGS": "--xla_dump_to=/data/zqx --xla_gpu_autotune_level=0",
            "XLA_TOKEN": "zqx",
            "LD_LIBRARY_PATH": f"{copy.folder}:/usr/lib:/home/zqx",
        },
        install=Install({"jax": "0.7.2", "nvidia-cudnn-cu12": "9.10.2.21"}, None, "9.8.0", None, (copy,), (copy,)),
        assignments=(Assignment("XLA_PYTHON_CLIENT_PREALLOCATE", "1", Place("a.py", 1, 1, "f('zqx')")),),
        call="step('zqx')",
    )
    text = bug_report(diagnose(evidence, f"{XLA}zqxuser uses zqxbox\n"))
    assert "zqx" not in text, text
    for useful in ("--xla_gpu_autotune_level=0", "=…/cuda/lib64:/usr/lib:/…", "cu12 9.10.2.21", "<user> uses <host>"):
        assert useful in text


def test_the_records_and_the_frames_stay_and_the_rest_is_counted():
    log = (
        f"step 1\n\n{XLA}Whatever XLA says\nTraceback (most recent call last):\n"
        '  File "/home/a/train.py", line 3, in main\n    step()\n'
        '  File "/home/a/lib/site-packages/jax/_src/api.py", line 9, in f\nValueError: whatever JAX says\n'
    )
    assert bug_report(convmagic.explain(log)).endswith(
        f"```text\n{' '.join(XLA.split())} Whatever XLA says\nTraceback (most recent call last):\n"
        '  File "…/train.py", line 3, in main\n  File "…/site-packages/jax/_src/api.py", line 9, in f\n'
        "ValueError: whatever JAX says\n```\n\nLeft out: 2 lines of source code, repeats or other output."
    )


def test_a_record_cannot_close_its_fence():
    assert "````text\n" in bug_report(convmagic.explain(f"{XLA}```"))


def test_a_failure_in_the_middle_of_a_long_log_stays():
    noise = "".join(f"{XLA}{'ab' * (n % 50)} {'c' * (n // 50)}\n" for n in range(1000))
    text = bug_report(convmagic.explain(f"{noise}{OOM}\n{noise.replace('c ', 'd ').replace('ab', 'ba')}"))
    assert len(text) < 65_536
    assert OOM in text.partition("### Log")[2]


@pytest.mark.parametrize(
    "text",
    [
        'op_name="jit(step)/Net/Conv_0/conv_general_dilated" No GPU/TPU found, 3 // 1 != 1, 2 GiB/s',
        "on /job:localhost/replica:0/task:0/device:GPU:0 and cuda:0, from float32 to bf16",
        "external/xla/xla/service/a.cc:1234] 12:34:56 std::bad_alloc in /usr/local/cuda-12.1/lib64/libcudnn.so.9",
        'pip install "jax[cuda12]==0.7.2" nvidia-cudnn-cu12==9.10.2.21, see https://docs.jax.dev/en/latest/faq.html',
    ],
)
def test_what_only_looks_like_a_place_stays(text):
    assert without_locations(text) == text


@pytest.mark.parametrize(
    "log",
    [
        "RuntimeError: Failed to allocate 64 bytes on device 'cuda:0'",
        "MemoryError",
        "RuntimeError: this op requires compute capability 8.0",
        "Segmentation fault (core dumped)",
        "Killed",
    ],
)
def test_it_gives_the_answer_that_the_whole_log_got(log):
    report = convmagic.explain(log)
    assert report.status != "ok"
    assert report.summary in bug_report(report)
