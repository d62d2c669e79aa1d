"""What the first release promised. The files in released/ were written by it, and are never made anew."""

import json
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from support.fake_gpu import RECORDED

import convmagic
from convmagic.diagnosis import diagnose
from convmagic.model.evidence import Evidence
from convmagic.model.stored import from_json

pytestmark = pytest.mark.each_python

RELEASED = Path(__file__).with_name("released")
REPORTS = json.loads((RELEASED / "reports.json").read_text())
LOG = RECORDED / "headroom/output.log"
KEYS = {
    "": "schema status cause alternatives convs fixes findings notes checks plan memory arrays",
    "fixes": "id title env restart change cost lines warnings",
    "findings": "cause summary evidence",
}


# Wrong answers that were corrected since, and the steps that were added to a log's.
CORRECTED = {"channel-mismatch/output.log": {"status": "problem", "cause": "shape-mismatch"}}
FOR_OPEN_CAUSES = {"find-process", "compare-versions", "recompute"}


def holds(new, old):
    """Keys may be added."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) >= len(old) and all(map(holds, new, old))
    return new == old


def command(*words, **options):
    program = Path(sys.executable).with_name("convmagic")
    return subprocess.run([program, *words], capture_output=True, text=True, **options)


def fix_ids():
    source = "".join(path.read_text() for path in Path(convmagic.__file__).parent.rglob("*.py"))
    return set(re.findall(r'(?:Fix|pip_fix|_option|one_line)\(\s*(?:evidence, )?"([a-z0-9-]+)"', source))


@pytest.mark.parametrize("name", REPORTS)
def test_a_log_or_a_recording_gets_the_answer_that_it_got(name):
    text = (RECORDED / name).read_text()
    is_log = name.endswith(".log")
    report = convmagic.explain(text) if is_log else diagnose(from_json(Evidence, json.loads(text)["evidence"]))
    new, old = report.to_dict(), REPORTS[name] | CORRECTED.get(name, {})
    if is_log and new["fixes"] and new["fixes"][0]["id"] == "recompute":  # which has taken a smaller batch's place
        new["fixes"].sort(key=lambda fix: fix["id"] != "shrink")
    added = FOR_OPEN_CAUSES - {fix["id"] for fix in old["fixes"]}
    assert holds(new | {"fixes": [fix for fix in new["fixes"] if fix["id"] not in added]}, old)


def test_the_functions_and_the_keys():
    report = convmagic.explain(text=LOG.read_text())
    assert isinstance(report, convmagic.Report)
    assert (len(report.conv_table()), list(report.memory_table())) == (3, ["device", "part", "name", "bytes"])
    data = report.to_dict()
    for part, keys in KEYS.items():
        assert set(keys.split()) <= (data[part][0] if part else data).keys()


def test_no_fix_id_is_gone_and_the_docs_list_them_all():
    assert set((RELEASED / "fix-ids.txt").read_text().split()) <= fix_ids()
    documented = re.findall(r"`([a-z0-9-]+)`", (RELEASED.parents[1] / "docs/causes.md").read_text())
    assert fix_ids() - set(documented) == set()


def test_each_cause_has_its_section_in_the_docs():
    sections = re.findall(r"(?m)^## (.*)", (RELEASED.parents[1] / "docs/causes.md").read_text())
    files = Path(convmagic.__file__).parent.glob("diagnosis/causes/[a-z]*.py")
    causes = {file.stem: re.findall(r'CAUSE = "(.*)"', file.read_text()) for file in files}
    assert [name for name, ids in causes.items() if not ids] == ["vague_failure"]  # which chooses among the others
    assert causes["headroom"] == ["headroom"]
    assert {cause for ids in causes.values() for cause in ids} - set(sections) == set()


def test_the_command_and_its_exit_statuses(monkeypatch):
    assert json.loads(command("explain", "-", "--json", input=LOG.read_text()).stdout)["cause"] == "headroom"
    assert command("explain", LOG, "--report").stdout.startswith("### Diagnosis")
    assert [command(*words).returncode for words in (["explain", LOG], ["explain", "nowhere"], [])] == [0, 2, 2]
    assert command("--version").stdout == f"convmagic {version('convmagic')}\n"
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "80%")
    checked = command("check", "--json")
    assert (checked.returncode, json.loads(checked.stdout)["cause"]) == (1, "bad-setting")


def test_the_magics(kernel):
    assert kernel.value("__import__('convmagic').last_report()") is None
    kernel.ok("import jax, numpy as np\nx, w = np.ones((2, 1, 8, 8), 'f4'), np.ones((1, 1, 3, 3), 'f4')")
    for line in (
        "%convcheck",
        "%convcheck --batch x:0 jax.lax.conv(x, w, (1, 1), 'SAME')",
        *(f"%convcheck --example {name}" for name in ("headroom", "contention", "too-big")),
        f"%convcheck --log '{LOG}'",
        f"%%convcheck\n{LOG.read_text()}",
    ):
        assert kernel.ok(line).cards, line
    for flag, said in (("--fix no-pool", "Nothing changed"), ("--undo", "nothing to undo"), ("--report", "###")):
        assert said in kernel.ok(f"%convcheck {flag}").stream("stdout")
    assert kernel.value("__import__('convmagic').check().to_dict()['status']") == "ok"


def test_a_notebook_that_it_saved_is_still_explained():
    report = convmagic.explain((RELEASED / "saved.ipynb").read_text()).to_dict()
    assert (report["cause"], len(report["convs"])) == ("headroom", 3)
