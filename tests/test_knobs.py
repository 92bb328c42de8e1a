"""No engine accepts a knob and ignores it, and what a knob declares about itself is true."""

import json
from dataclasses import replace
from functools import reduce
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.ninfer import write_model
from tightfit.conversations.origin import origin_of
from tightfit.engine.driver import Launch
from tightfit.engine.embedded import LACKS, EmbeddedDriver
from tightfit.engine.flags import Dialect, flatten, server_flags
from tightfit.engine.known_flags import SPELLINGS
from tightfit.errors import BadInput
from tightfit.goal import Goal
from tightfit.knob import Affects, Passed
from tightfit.machine.file import read_machine
from tightfit.machine.machine import Gpu, Machine
from tightfit.model.companions import with_companions
from tightfit.model.locate import locate
from tightfit.model.model import load_model
from tightfit.model.shape import shape_of
from tightfit.ninfer.flags import server_flags as ninfer_flags
from tightfit.ninfer.planner import make_plan as ninfer_plan
from tightfit.plan.calibration import load_key
from tightfit.plan.plan import Budget, Capabilities, Plan, Tier
from tightfit.plan.planner import make_plan
from tightfit.runtime.launch import _hand_over_job
from tightfit.runtime.survey import allowed
from tightfit.server.apis.thinking import leaving_room
from tightfit.server.defaults import with_samplers, with_thinking
from tightfit.settings import KNOBS, Settings, affecting, spell
from tightfit.units import GiB

RTX_5080 = read_machine(Path(__file__).parents[1] / "examples" / "machines" / "rtx5080.toml")
CARDS = tuple(Gpu(name="Card", vram=8 * GiB, device=f"CUDA{number}") for number in range(2))
TWO_CARDS = Machine("PC", "linux", 32 * GiB, 30 * GiB, 4, CARDS)
# For the knobs whose metavar lists no values, and which take none of the usual numbers.
TYPED = {
    **{"context": "8k", "ubatch": "256", "expert_cache": "1G", "kv_k": "q8_0", "kv_v": "q8_0"},
    **{"tensor_split": "3,1", "tensor_overrides": "exps=CPU", "spec_type": "none ngram-mod"},
    **{"rope_scaling": "yarn", "chat_template": __file__},
    **{"metadata": "a.b=bool:true", "engine_args": "--grammar", "logit_bias": "5+1"},
    **{"reasoning_effort": "low", "template_arguments": '{"a":1}', "reasoning_format": "none"},
    **{"template_text": "chatml", "samplers": "top_k", "dry_allowed_length": "5"},
    **{"devices": "CUDA1", "draft_devices": "CUDA0", "split_mode": "row", "adapters": __file__},
    **{"draft_kv_k": "q8_0", "draft_kv_v": "q8_0", "main_gpu": "1"},
}
# Knobs that mean something only beside another.
BESIDE = {"kv_unified": {"slots": 2}, "pager_readers": {"expert_cache": GiB}}
# Those that reach the engine only through the planner, with what they need beside them.
PLANNED = {"devices": {}, "main_gpu": {"split_mode": "none"}, "draft_model": {}}
PLANNED |= {name: {"tensor_split": (1, 1)} for name in ("draft_devices", "draft_gpu_layers")}


def for_family(family):
    return [name for name, knob in KNOBS.items() if family in knob.engines]


def another_value(name, usual):
    knob = KNOBS[name]
    if not knob.parse:
        return not usual
    for text in TYPED.get(name, "").split() or (*knob.metavar.split("|"), "2", "0.5", "1"):
        try:
            if (value := knob.parse(text)) not in (usual, None):
                return value
        except BadInput:
            continue
    pytest.fail(f"Add a value for {name} to TYPED.")


def pair(name):
    usual = Settings(**{"gpu_layers": 9, "tensor_split": (1, 1), **BESIDE.get(name, {})})
    return usual, replace(usual, **{name: another_value(name, getattr(usual, name))})


def on_two_cards(settings):
    return Plan(TWO_CARDS, settings, Budget(Tier(GiB), (Tier(GiB, weights=1),) * 2))


def to_the_library(model, plan):
    jobs = []
    if plan.settings.needs_library:
        engine = SimpleNamespace(take_job=jobs.append, stopped=True)
        _hand_over_job(engine, model, plan)
    written = [Path(job.environment["TIGHTFIT_NATIVE_JOB"]).read_bytes() for job in jobs]
    for job in jobs:
        job.remove_file()
    return written


def to_each_request(plan):
    request = with_samplers(with_thinking({}, plan.settings), plan.settings)
    return leaving_room(
        request, 9000, Settings(reasoning_budget=plan.settings.reasoning_budget), {}
    )


def to_llama_server(model, plan):
    flags = flatten(server_flags(model, plan, Dialect()))
    return flags, to_the_library(model, plan), to_each_request(plan)


def to_embedded(model, plan):
    command = EmbeddedDriver().command(Launch(model, plan, "name", 1, "key"))
    return json.loads(command.stdin), to_the_library(model, plan), to_each_request(plan)


def planned_pair(name, path):
    draft = {"draft_model": str(path)}
    usual = PLANNED[name] | (draft if name in ("draft_devices", "draft_gpu_layers") else {})
    change = draft if name == "draft_model" else {name: getattr(pair(name)[1], name)}
    for goal in (Goal(usual), Goal(usual | change)):
        model = with_companions(load_model(path), goal.pinned)
        yield model, make_plan(shape_of(model), allowed(TWO_CARDS, goal), goal, Capabilities())


@pytest.mark.parametrize("name", for_family("llama.cpp"))
def test_a_knob_reaches_llama_server_and_the_embedded_engine(name, tiny):
    given = ((load_model(tiny), on_two_cards(settings)) for settings in pair(name))
    usual, changed = planned_pair(name, tiny) if name in PLANNED else given
    assert to_llama_server(*usual) != to_llama_server(*changed)
    if name not in LACKS:
        assert to_embedded(*usual) != to_embedded(*changed)


@pytest.mark.parametrize("name", sorted(LACKS))
def test_the_embedded_engine_names_a_knob_that_it_cannot_take(name, tiny):
    goal = Goal({name: getattr(pair(name)[1], name)})
    try:
        plan = make_plan(shape_of(load_model(tiny)), TWO_CARDS, goal, Capabilities(lacks=LACKS))
        said = " ".join(plan.notices)
    except BadInput as error:
        said = str(error)
    assert any(flag in said for flag in (*KNOBS[name].flags, *KNOBS[name].off_flags, "--grammar"))


@pytest.mark.parametrize("name", KNOBS)
def test_a_knob_reaches_ninfer_or_is_refused(name, folder):
    model = locate(str(write_model(folder / "knobs.ninfer")))
    beside = {"context": 4096, **({"slots": 2} if name == "kv_unified" else {})}
    usual = ninfer_plan(model, RTX_5080, Goal(beside))
    goal = Goal(beside | {name: another_value(name, getattr(usual.settings, name))})
    if name in for_family("ninfer"):
        changed = ninfer_plan(model, RTX_5080, goal)
        given = [(ninfer_flags(model, plan), to_each_request(plan)) for plan in (usual, changed)]
        assert given[0] != given[1]
    else:
        with pytest.raises(BadInput, match="NInfer, which has no --"):
            ninfer_plan(model, RTX_5080, goal)


@pytest.mark.parametrize("name", sorted(KNOBS.keys() - for_family("llama.cpp")))
def test_llama_cpp_refuses_the_knobs_of_ninfer(name, tiny):
    goal = Goal({name: getattr(pair(name)[1], name)})
    with pytest.raises(BadInput, match=r"llama\.cpp, which has no --"):
        make_plan(shape_of(load_model(tiny)), TWO_CARDS, goal, Capabilities())


def test_the_embedded_engine_has_every_parameter_that_a_knob_names():
    import xllamacpp

    params = xllamacpp.CommonParams()
    for name, knob in KNOBS.items():
        if knob.embedded and knob.embedded.path:
            *owners, last = knob.embedded.path.split(".")
            owner = reduce(getattr, owners, params)
            before = repr(getattr(owner, last))
            setattr(owner, last, knob.embedded.convert(getattr(pair(name)[1], name)))
            assert repr(getattr(owner, last)) != before, name


def test_a_flag_that_goes_to_llama_server_is_one_of_its_own():
    for name in for_family("llama.cpp"):
        if (knob := KNOBS[name]).passed is not Passed.NEVER:
            assert {*knob.flags} <= SPELLINGS.keys(), name


def test_a_value_is_read_as_it_is_written():
    for name, knob in KNOBS.items():
        if knob.parse:
            value = getattr(pair(name)[1], name)
            assert knob.parse(spell(name, value)) == value, name


def test_what_a_knob_affects_is_in_the_keys(tiny):
    def origin(settings):
        return origin_of(load_model(tiny), "engine", None, settings, rotated=True)

    for name in KNOBS:
        usual, changed = pair(name)
        in_origin = origin(usual).setup != origin(changed).setup
        assert in_origin == (name in affecting(Affects.KV_STATE)), name
        assert (load_key(usual) != load_key(changed)) == (name in affecting(Affects.BUFFERS)), name


def test_the_origin_of_a_released_state_stays_the_same(tiny):
    stretched = Settings(slots=2, rope_scaling="yarn", rope_scale=4.0)
    setups = [
        origin_of(load_model(tiny), "engine", None, settings, rotated=True).setup
        for settings in (Settings(), stretched)
    ]
    assert setups == ["81b2fd7fdd8d63c543014132608c73e1", "c4668587032b60edb0e9cfdf8e3705b8"]
