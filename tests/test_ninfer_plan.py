"""NInfer's budget against the published figures, and what its planner gives up."""

import json
import shlex
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from support.command import tightfit
from support.ninfer import REPORTED, SIZES, write_model
from tightfit.engine.flags import flatten
from tightfit.errors import BadInput
from tightfit.goal import Goal
from tightfit.machine.file import read_machine
from tightfit.model.locate import locate
from tightfit.ninfer.arguments import read_arguments
from tightfit.ninfer.budget import reservation_for
from tightfit.ninfer.flags import server_flags
from tightfit.ninfer.planner import make_plan
from tightfit.settings import Settings
from tightfit.units import GiB, MiB

MACHINES = Path(__file__).parents[1] / "examples" / "machines"
RTX_5080 = read_machine(MACHINES / "rtx5080.toml")
FULL = Settings(131_072, kv_k="q4_0", kv_v="q4_0", ubatch=1792, draft_tokens=3, vision_tokens=2048)
BEFORE_RESERVING = SIZES["text/layers"] + SIZES["mtp/layer"] + 276 * MiB
PUBLISHED = (
    "m.ninfer --max-context 131072 --kv-capacity 131072 --prefill-chunk 1792 --kv-dtype q4 "
    "--spec mtp --draft-tokens 3 --embedding-host --vision --vision-max-tokens 2048 "
    "--default-thinking-budget 2048 --prefix-checkpoint-policy rolling-tool"
)


@pytest.fixture(scope="module")
def model(folder):
    return locate(str(write_model(folder / "planned.ninfer")))


def plan(model, available=None, machine=RTX_5080, **pinned):
    ceilings = {"CUDA0": BEFORE_RESERVING + available} if available else {}
    return make_plan(model, machine, Goal(pinned, ceilings=ceilings))


def test_force_starts_with_the_least_that_the_pins_allow(model):
    goal = Goal({"context": 262_144}, force=True)
    refused, forced = (make_plan(model, RTX_5080, replace(goal, force=x)) for x in (False, True))
    assert (refused.fits, forced.fits, forced.settings) == (False, True, refused.settings)
    assert forced.concessions and "only because of --force" in forced.notices[0]


def test_regression_of_the_full_profile_term_by_term():
    """The small buffers were fitted to this total, so it shows a change but proves no formula."""
    terms = reservation_for(FULL)
    assert terms.total == 2_938_879_232
    assert terms.kv + terms.draft_kv == 2_424_377_344
    assert (terms.state, terms.replay, terms.workspace) == (153_944_064, 7_151_616, 243_296_256)


@pytest.mark.parametrize(
    ("chunk", "vision", "graphs", "available", "slack"),
    [
        (896, 0, False, 2624.56, 46.39),
        (896, 1792, False, 2624.56, 28.88),
        (896, 2048, False, 2624.57, 10.08),
        (896, 2048, True, 3418.56, 715.54),
        (896, 0, True, 3509.88, 843.17),
        (1792, 0, True, 3509.94, 727.23),
    ],
)
def test_the_published_slack(chunk, vision, graphs, available, slack):
    settings = replace(FULL, ubatch=chunk, vision_tokens=vision, cuda_graphs=graphs)
    assert available - reservation_for(settings).total / MiB == pytest.approx(slack, abs=0.011)


@pytest.mark.parametrize(
    ("change", "starts"),
    [
        ({}, False),
        ({"ubatch": 256}, False),
        ({"vision_tokens": 0, "cuda_graphs": False, "ubatch": 512}, True),
        ({"vision_tokens": 0, "ubatch": 64}, True),
        ({"context": 98_304}, True),
    ],
)
def test_the_owners_attempts(change, starts):
    assert (reservation_for(replace(FULL, **change)).total <= REPORTED) == starts


@pytest.mark.parametrize(
    ("mebibytes", "chunk", "graphs", "vision", "drafts"),
    [
        (2803, 1792, True, 2048, 3),
        (2802, 896, True, 2048, 3),
        (2630, 896, False, 2048, 3),
        (2600, 896, False, 1024, 3),
        (2560, 512, False, 1024, 3),
        (2500, 1792, True, 2048, 0),
        (2100, 256, False, 0, 0),
    ],
)
def test_the_cheapest_is_given_up_first(model, mebibytes, chunk, graphs, vision, drafts):
    got = plan(model, mebibytes * MiB, context=131_072).settings
    assert (got.ubatch, got.cuda_graphs, got.vision_tokens) == (chunk, graphs, vision)
    assert (got.context, got.kv_k, got.draft_tokens) == (131_072, "q4_0", drafts)


def test_the_stated_memory_wins_each_concession_back(model):
    planned = plan(model, REPORTED, context=131_072)
    undoing = {
        "host-embeddings": {"host_embeddings": False},
        "ubatch": {"ubatch": 1792},
        "cuda-graphs": {"cuda_graphs": True},
        "kv-type": {"kv_k": "q8_0", "kv_v": "q8_0"},
    }
    assert [each.code for each in planned.concessions] == list(undoing)
    idle = replace(RTX_5080, gpus=(replace(RTX_5080.gpus[0], vram=32 * GiB),))
    for each in planned.concessions:
        pins = asdict(planned.settings) | undoing[each.code]
        assert plan(model, REPORTED + each.needs, idle, **pins).fits
        assert not plan(model, REPORTED + each.needs - 1, idle, **pins).fits


def test_the_default_context_follows_the_card(model):
    usual = plan(model).settings
    assert (usual.context, usual.kv_k, usual.host_embeddings) == (32_768, "q8_0", False)
    small = replace(RTX_5080.gpus[0], name="RTX 5060", vram=8 * GiB)
    large = replace(small, name="RTX 5090", vram=32 * GiB, device="CUDA1")
    roomy = plan(model, machine=replace(RTX_5080, gpus=(small, large)))
    assert roomy.settings.context > 200_000
    assert (roomy.settings.kv_k, roomy.concessions) == ("bf16", ())
    assert ("--device", "1") in server_flags(model, roomy)
    short = plan(model, 300 * MiB)
    assert short.fits
    assert short.concessions[-1].code == "context"


def test_a_card_with_what_the_owner_had_keeps_its_drafts(model):
    card = RTX_5080.gpus[0]
    busy = replace(
        RTX_5080, gpus=(replace(card, vram_used=card.vram - BEFORE_RESERVING - REPORTED),)
    )
    goal = Goal({"context": 131_072})
    got = make_plan(model, busy, goal).settings
    assert (got.ubatch, got.cuda_graphs, got.draft_tokens) == (896, False, 3)
    past = make_plan(model, busy, replace(goal, vram_margin=-173 * MiB))
    assert past.budget.reservation == 2_938_879_232


def test_little_ram_keeps_the_embeddings_on_the_card(model):
    planned = make_plan(model, RTX_5080, Goal({"context": 73_728}, ram=GiB))
    assert planned.fits
    assert (planned.settings.host_embeddings, planned.settings.draft_tokens) == (False, 0)
    assert plan(model, context=73_728).settings.host_embeddings


def test_pins_are_kept_and_the_way_out_fits(model):
    pins = {"context": 131_072, "kv_k": "q8_0"}
    planned = plan(model, **pins)
    assert (
        "It fits with --cache-type-k q4_0 --cache-type-v q4_0; or with --context" in planned.problem
    )
    assert all(plan(model, **pins | change).fits for change in planned.nearest)
    assert not plan(model, **pins | {"context": planned.longest_context + 1024}).fits


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"threads": 8, "cpu_moe_layers": 3}, "has no --n-cpu-moe and no --threads"),
        ({"repack": False}, "has no --no-repack"),
        ({"kv_k": "q5_1"}, "no q5_1 KV cache"),
        ({"kv_k": "q8_0", "kv_v": "q4_0"}, "in one type"),
        ({"draft_tokens": 6}, "from 0 to 5"),
        ({"slots": 9}, "from 1 to 8"),
        ({"ubatch": 100}, "Give -ub 112"),
        ({"spec_type": "ngram-mod"}, "no --spec-type ngram-mod"),
        ({"context": 300_000}, "cannot stretch"),
        ({"vision": False, "vision_tokens": 512}, "Give only one"),
    ],
)
def test_what_ninfer_lacks_is_refused_by_name(model, pins, message):
    with pytest.raises(BadInput, match=message):
        plan(model, **pins)


def test_llama_cpp_refuses_what_only_ninfer_has(tiny):
    done = tightfit("plan", tiny, "--no-cuda-graph", "--machine", MACHINES / "rtx5080.toml")
    assert done.returncode == 2
    assert "llama.cpp, which has no --no-cuda-graphs" in done.stderr


def test_other_cards_and_systems_get_the_steps(model):
    old = plan(model, machine=read_machine(MACHINES / "gtx1060.toml"))
    assert "RTX 50 card" in old.problem
    assert "has 6.1.\nName a GGUF file" in old.problem
    assert "no GPU" in plan(model, machine=replace(RTX_5080, gpus=())).problem
    assert "wsl --install" in plan(model, machine=replace(RTX_5080, os="windows")).notices[0]


def test_the_command_needs_no_engine_for_another_machine(model):
    arguments = "plan", model.path, "--machine", MACHINES / "rtx5080.toml", "--context", "128k"
    answer = json.loads(tightfit(*arguments, "--json").stdout)
    (gpu,) = answer["gpus"]
    assert (answer["fits"], answer["reservation"]) == (True, 2_938_879_232)
    parts = ("kv", "state", "compute", "draft", "vision")
    assert sum(gpu[part] for part in parts) == 2_938_879_232
    assert "NInfer reserves 2,938,879,232 bytes" in tightfit(*arguments).stdout

    script = tightfit(*arguments, "--emit", "sh", "--alias", "q", "--reasoning-budget", 2048).stdout
    _, program, *words, _ = shlex.split(script.replace("\\\n", ""), comments=True)
    read = read_arguments(words)
    assert (program, read.model, read.listen) == ("ninfer-serve", str(model.path), {"alias": "q"})
    assert read.pinned == read_arguments(PUBLISHED.split()).pinned
    assert "use sh, bat or ps1" in tightfit(*arguments, "--emit", "ini").stderr


@pytest.mark.parametrize(
    "pins",
    [
        {"context": 131_072},
        {"slots": 2, "context": 5000, "temperature": 0.5, "max_tokens": 99, "seed": 4},
        {"slots": 3, "kv_unified": True, "vision": False, "draft_tokens": 0, "cuda_graphs": False},
    ],
)
def test_flags_read_back_to_their_settings(model, pins):
    planned = plan(model, **pins)
    read = read_arguments(flatten(server_flags(model, planned)))
    assert (read.unknown, read.problems) == ((), ())
    assert plan(model, **read.pinned).settings == planned.settings


def test_a_command_line_with_mistakes():
    words = "m.ninfer --vision --api-key=secret -ngl 99 --kv-dtype fp8 --cors --max-context"
    read = read_arguments(words.split())
    assert read.unknown == ("--api-key=", "-ngl")
    assert [problem.split()[0] for problem in read.problems] == ["--max-context", "--kv-dtype:"]
    assert (read.pinned["context"], read.pinned["vision_tokens"]) == (8192, 8192)
    assert read.other == {"--cors": None}
