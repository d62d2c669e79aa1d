"""Runs a failing call as a cell would, and then again with a suggested change."""

import linecache
import uuid

import pytest

from convmagic.diagnosis import diagnose
from convmagic.model.evidence import Evidence
from convmagic.shapes import frames


def run(source, namespace):
    file = f"cell-{uuid.uuid4().hex}.py"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), namespace)


def error_of(source, namespace):
    with pytest.raises(Exception) as raised:
        run(source, namespace)
    return raised.value.with_traceback(raised.tb.tb_next.tb_next)  # from the cell on


def report_of(source, namespace):
    found = frames.read(error_of(source, namespace))
    return diagnose(Evidence("live", mismatch=found)) if found else None


def assert_mended(namespace, setup, call, words, fixes):
    """`fixes` are the first ones' ids. Each one's code must make the call pass, where it is more than an argument."""
    for at, fix_id in enumerate(fixes.split()):
        scope = dict(namespace)
        run(setup, scope)
        report = report_of(call, scope)
        assert words in report.summary
        fix = report.fixes[at]
        assert fix.id == fix_id
        if fix_id == "map-batch" or fix.lines.startswith("jax.vmap"):
            run(fix.lines, scope)
        elif fix.lines.partition("(")[0].endswith(("Conv", "ConvTranspose", "1d", "2d")):
            run(f"net = {fix.lines}\n{call}", scope)
        elif " = " in fix.lines:
            run(f"{fix.lines}\n{call}", scope)
        else:  # an argument, for which the set-up or the call has a place
            assert "**more" in setup + call
            run(f"more = dict({fix.lines}\n)\n{setup}\n{call}", scope)
