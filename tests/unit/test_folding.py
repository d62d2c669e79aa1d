"""Folding a log's repeats does work in proportion to its length."""

import pytest

from convmagic.logs import excerpt


@pytest.mark.parametrize("block", ["\n", " \n", "\n \n\t\n", "a\n", "a\n\n", "\n" * 7 + "a\n", "\n" * 9 + "a\n"])
def test_each_line_is_looked_at_a_bounded_number_of_times(monkeypatch, block):
    looks = []

    class Counted(list):
        def __getitem__(self, index):
            looks.append(index)
            return super().__getitem__(index)

    real = excerpt._repeat_at
    monkeypatch.setattr(excerpt, "_repeat_at", lambda keys, at: real(Counted(keys), at))
    log = f"first\n{block * 400}last"
    folded = excerpt.fold_repeats(log)
    assert len(looks) < 30 * log.count("\n")
    assert folded == log if block.isspace() else folded.endswith("last")
