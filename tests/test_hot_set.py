"""What the pager is told before it starts: the saved hot set, and its number of readers."""

import json

import pytest

from tightfit.machine.machine import Disk
from tightfit.model.model import load_model
from tightfit.native.counters import LayerUses
from tightfit.native.hot_set import HotSet
from tightfit.native.job import HotExpert
from tightfit.native.weights import PagedLayer
from tightfit.plan.expert_cache import readers_for

LAYERS = [PagedLayer(5, 3, []), PagedLayer(7, 3, [])]


@pytest.fixture
def model(tiny, fresh_home):
    """Each of its tokens uses two experts."""
    return load_model(tiny)


def test_runs_add_up_and_layers_that_a_run_did_not_page_are_kept(model):
    HotSet(model).save([LayerUses(5, [2, 2, 0]), LayerUses(7, [0, 10, 10])])
    HotSet(model).save([LayerUses(5, [2, 0, 2])])
    assert HotSet(model).hottest_first(LAYERS) == [
        *(HotExpert(0, 0, 1_000_000), HotExpert(1, 1, 1_000_000), HotExpert(1, 2, 1_000_000)),
        *(HotExpert(0, 1, 500_000), HotExpert(0, 2, 500_000)),
    ]


def test_a_long_history_does_not_drown_a_new_habit(model):
    HotSet(model).save([LayerUses(5, [10**9, 10**9, 0])])
    HotSet(model).save([LayerUses(5, [30_000, 0, 30_000])])
    assert [hot.expert for hot in HotSet(model).hottest_first(LAYERS)] == [0, 2, 1]


def test_another_model_has_its_own(model, merged):
    HotSet(model).save([LayerUses(5, [1, 1, 0])])
    assert HotSet(load_model(merged)).hottest_first(LAYERS) == []


@pytest.mark.parametrize(
    "uses",
    [None, [], {"x": [1, 1, 0]}, {"5": 3}, {"5": [1, 1]}, {"5": [1, -1, 0]}, {"5": ["1", 1, 0]}]
    + [{"5": [bad, 1, 0]} for bad in (float("nan"), float("inf"), 10**400, None)],
)
def test_a_damaged_file_is_ignored_and_replaced(model, fresh_home, uses):
    HotSet(model).save([LayerUses(5, [1, 1, 0])])
    (path,) = fresh_home.glob("hot-sets/*.v1.json")
    path.write_text(json.dumps({"format": 1, "uses": uses}), encoding="utf-8")
    damaged = HotSet(model)
    assert damaged.hottest_first(LAYERS) == []
    damaged.save([LayerUses(5, [0, 1, 1])])
    assert json.loads(path.read_bytes()) == {"format": 1, "uses": {"5": [0, 1, 1]}}


@pytest.mark.parametrize(
    ("disk", "readers"),
    [
        (Disk("ext4", 150e6), 2),
        (Disk("ntfs", 520e6), 4),
        (Disk("ext4", 3e9), 8),
        (Disk(), 8),
        (Disk("9p", 150e6), 8),
    ],
)
def test_the_readers_suit_the_disk(disk, readers):
    assert readers_for(disk) == readers
