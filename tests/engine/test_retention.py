"""The ranks of a compiled engine delete old recordings side by side, and never communicate."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

from tpgate_tap import retention
from tpgate_tap.budget import Limits

COUNT = 120


def test_ranks_that_delete_the_same_recordings_at_once_keep_the_same_spread(tmp_path):
    for number in range(1, COUNT + 1):
        (part := retention.path_of(tmp_path, number)).mkdir()
        (part / "rank-0.jsonl").write_text('"rows":10')
    ranks = [retention.Retention(tmp_path, Limits(160, 1 << 30), 4, COUNT + 1) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda rank: rank.make_room(0.0), ranks))
    kept = retention.numbers_in(tmp_path)
    assert len(kept) <= 16 and {1, COUNT} < set(kept)
    assert {4 * (number - 1) // COUNT for number in kept} == {0, 1, 2, 3}


def test_a_recording_that_vanishes_while_it_is_listed_is_no_error(tmp_path, monkeypatch):
    (part := tmp_path / "part-1").mkdir()
    scandir = os.scandir

    def after_another_rank(path):
        monkeypatch.undo()
        shutil.rmtree(part)
        return scandir(path)

    monkeypatch.setattr("os.scandir", after_another_rank)
    assert retention.own_files(part) == [] and not part.exists()
