"""-dev, -sm, -mg, -nkvo and --swa-full: on the real engines, and on described machines."""

import pytest

from support.command import serving
from support.launched import about, greedy, launched, logged
from support.talk import FROM_DISK, Talk, saved, warnings, words
from tightfit.engine.driver import Launch
from tightfit.engine.embedded import engine_params
from tightfit.engine.flags import Dialect, server_flags
from tightfit.errors import BadInput
from tightfit.goal import Goal
from tightfit.machine.machine import Gpu, Machine
from tightfit.model.companions import with_companions
from tightfit.model.locate import locate
from tightfit.model.shape import shape_of
from tightfit.plan.plan import Capabilities
from tightfit.plan.planner import make_plan
from tightfit.runtime.survey import allowed
from tightfit.units import GiB, MiB

pytestmark = pytest.mark.usefixtures("fresh_home")
CARDS = tuple(
    Gpu("Card", size * GiB, device=f"CUDA{number}") for number, size in enumerate((8, 16, 12))
)
THREE_CARDS = Machine("PC", "linux", 64 * GiB, 60 * GiB, 8, CARDS)
EMBEDDED = Capabilities(takes_device_list=False)


def planned(path, engine=None, **pinned):
    """Return the plan, llama-server's flags for it, and the embedded engine's parameters."""
    goal, model = Goal({"context": 8192} | pinned), with_companions(locate(str(path)), pinned)
    plan = make_plan(shape_of(model), allowed(THREE_CARDS, goal), goal, engine or Capabilities())
    params = engine_params(Launch(model, plan, "name", 1, "key"))
    return plan, dict(server_flags(model, plan, Dialect())), params


def test_nkvo_leaves_the_caches_in_ram(llama_server, tiny):
    with launched(tiny, llama_server, kv_offload=False) as running:
        sizes, tiers = logged(running), running.plan.tiers
    assert sizes["Vulkan0", "KV"] == sizes["Vulkan0", "RS"] == tiers["Vulkan0"].kv == 0
    assert 0 < tiers["Vulkan0"].weights == about(sizes["Vulkan0", "model"])
    assert 0 < tiers["RAM"].kv == about(sizes["RAM", "KV"])
    assert 0 < tiers["RAM"].state == about(sizes["RAM", "RS"])
    # The card attends over a copy of each layer's cache.
    assert tiers["RAM"].kv < sizes["Vulkan0", "compute"] <= tiers["Vulkan0"].compute


def test_nkvo_buys_room_for_weights_and_slows_a_full_context(hollow_35b):
    pins = {"devices": ("CUDA0",), "context": 131072, "kv_k": "f16", "ubatch": 512}
    usual, moved = (planned(hollow_35b, kv_offload=each, **pins)[0] for each in (True, False))
    assert moved.budget.ram.kv == usual.budget.gpus[0].kv == 2560 * MiB
    assert moved.settings.cpu_moe_layers < usual.settings.cpu_moe_layers
    assert moved.speed.at_full_context < usual.speed.at_full_context / 2


def test_swa_full_is_counted_and_lets_an_early_edit_reuse_the_cache(each_engine, gpt_oss):
    prompt, sizes, reused = [*range(300, 900)], [], []
    for is_full in (False, True):
        with launched(gpt_oss, each_engine, 0, swa_full=is_full, checkpoints=0) as running:
            greedy(running, prompt, n_predict=1)
            reused.append(greedy(running, [*prompt[:200], 999], n_predict=1)["timings"]["cache_n"])
            sizes.append(logged(running)["RAM", "KV"])
        assert running.plan.budget.ram.kv == about(sizes[-1])
    assert (reused, sizes[1]) == ([0, 200], about(2 * MiB))
    assert sizes[0] < 1.2 * MiB


def test_swa_full_declines_to_save_conversations(gpt_oss):
    with serving(gpt_oss, "--swa-full", "-t", "1", *FROM_DISK) as server:
        for seed in (1, 2):  # the second would have the first saved
            Talk().say(server, words(seed, 600))
        assert "With --swa-full, conversations are not saved" in warnings(server)
        assert not saved(server)


@pytest.mark.parametrize(
    ("pins", "is_used"),
    [({"devices": ("Vulkan0",), "split_mode": "none"}, True), ({"devices": ("none",)}, False)],
)
def test_a_named_device_is_the_one_in_use(llama_server, narrow, pins, is_used):
    with launched(narrow, llama_server, **pins) as running:
        sizes = logged(running)
    assert ("Vulkan0" in running.plan.tiers) == is_used
    for device, tier in running.plan.tiers.items():
        assert tier.weights == about(sizes[device, "model"])


def test_one_card_is_chosen_by_name_or_by_number(hollow_35b):
    for pins in (
        {"devices": ("CUDA2",)},
        {"split_mode": "none", "main_gpu": 2},
        {"devices": ("CUDA2", "CUDA0"), "split_mode": "none"},
    ):
        plan, flags, params = planned(hollow_35b, EMBEDDED, **pins)
        assert 10 * GiB < plan.tiers["CUDA2"].used < 12 * GiB
        assert (flags["--device"], params["split_mode"], params["main_gpu"]) == ("CUDA2", 0, 2)


def test_shares_follow_the_order_of_the_named_cards(hollow_35b):
    pins = {"devices": ("CUDA1", "CUDA0"), "tensor_split": (3, 1), "cpu_moe_layers": 999}
    plan, flags, _ = planned(hollow_35b, **pins)
    assert (flags["--device"], flags["--tensor-split"]) == ("CUDA1,CUDA0", "3,1")
    assert plan.tiers["CUDA1"].kv > 2 * plan.tiers["CUDA0"].kv > 0
    with pytest.raises(BadInput, match="Any llama-server can use CUDA1,CUDA0"):
        planned(hollow_35b, EMBEDDED, **pins)


@pytest.mark.parametrize(("mode", "number"), [("row", 2), ("tensor", 3)])
def test_cards_that_cut_up_the_tensors_each_hold_their_share(hollow_27b, mode, number):
    pins = {"split_mode": mode, "main_gpu": 1, "tensor_split": (1, 2, 1), "spec_type": "none"}
    plan, flags, params = planned(hollow_27b, **pins)
    first, second, third = plan.budget.gpus
    assert second.weights == about(2 * first.weights) == about(2 * third.weights)
    assert (flags["--split-mode"], flags["--main-gpu"]) == (mode, "1")
    assert (params["split_mode"], params["main_gpu"]) == (number, 1)
    assert planned(hollow_27b, split_mode=mode)[0].budget.fits


def test_a_card_can_be_kept_for_the_draft(narrow, dense):
    pins = {"devices": ("CUDA0",), "draft_devices": ("CUDA1",), "draft_model": str(dense)}
    plan, flags, _ = planned(narrow, **pins)
    in_lower_case = pins | {"devices": ("cuda0",), "draft_devices": ("cuda1",)}
    assert planned(narrow, **in_lower_case)[1] == flags
    model_card, draft_card = plan.budget.gpus
    assert model_card.weights > 0 == model_card.draft
    assert draft_card.draft > 0 == draft_card.weights
    assert (flags["--tensor-split"], flags["--device-draft"]) == ("5,0", "CUDA1")


def test_wrong_devices_are_refused_and_idle_flags_are_named(narrow):
    for pins, cause in [
        ({"devices": ("Vulkan0",)}, "Give CUDA0 or CUDA1 or CUDA2 or none"),
        ({"draft_devices": ("CUDA7",)}, "-devd names 'CUDA7'"),
        ({"split_mode": "none", "main_gpu": 3}, "Give 0 for CUDA0, 1 for CUDA1, 2 for CUDA2"),
        ({"split_mode": "none", "tensor_split": (1, 1)}, "-ts has 2 shares"),
        ({"split_mode": "tensor", "flash_attention": "off"}, "needs flash attention"),
    ]:
        with pytest.raises(BadInput, match=cause):
            planned(narrow, **pins)
    notices = " ".join(planned(narrow, main_gpu=1, swa_full=True)[0].notices)
    assert "-mg needs `-sm none`" in notices
    assert "no sliding window" in notices
