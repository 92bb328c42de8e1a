"""LoRAs: their effect on the real engines, their memory, and the conversations saved with them."""

import math
import os
import shutil
import sys

import pytest

from support import models
from support.command import serving, tightfit
from support.launched import about, greedy, launched, logged
from support.talk import FROM_DISK, Talk, once_saved, words
from tightfit import parsers
from tightfit.conversations.origin import origin_of
from tightfit.errors import BadInput
from tightfit.goal import Goal
from tightfit.model.companions import with_companions
from tightfit.model.locate import locate
from tightfit.runtime.profiles.matching import limits_of
from tightfit.settings import KNOBS, Settings
from tightfit.units import MiB

pytestmark = pytest.mark.usefixtures("fresh_home")


@pytest.fixture(scope="module")
def lora(narrow, folder):
    return models.lora(folder / "narrow, adapted.gguf", narrow)


def chances(model, engine, **pins):
    """Of each token, as the first of the answer."""
    with launched(model, engine, 0, repack=False, **pins) as running:
        answer = greedy(running, n_predict=1, n_probs=models.TINY.vocab)
        if "expert_cache" in pins:
            assert running.engine.job.pager.evictions > 0
    (first,) = answer["completion_probabilities"]
    return {each["id"]: math.exp(each["logprob"]) for each in first["top_logprobs"]}


def distance(one, other):
    return sum(abs(one.get(token, 0) - other.get(token, 0)) for token in one | other)


def test_it_has_the_same_effect_with_the_pager_and_our_operators(each_engine, gpt_oss, tmp_path):
    """It adapts the experts too."""
    adapters = ((str(models.lora(tmp_path / "lora.gguf", gpt_oss)), 1.0),)
    plain = chances(gpt_oss, each_engine, kernels=False, adapters=adapters)
    effect = distance(plain, chances(gpt_oss, each_engine, kernels=False))
    ours = chances(gpt_oss, each_engine, adapters=adapters, expert_cache=MiB // 4)
    assert effect > 0.5
    assert distance(ours, plain) < effect / 5


@pytest.mark.skipif(sys.platform == "win32", reason="there, every absolute path has a colon")
def test_scales_add_up_and_survive_a_colon_in_the_path(each_engine, narrow, lora, tmp_path):
    colon = shutil.copy(lora, tmp_path / "C:lora.gguf")
    half = chances(narrow, each_engine, adapters=((str(lora), 0.5),))
    parts = chances(narrow, each_engine, adapters=((str(colon), -0.5), (str(lora), 1.0)))
    assert distance(half, parts) < 0.02
    assert distance(half, chances(narrow, each_engine, adapters=((str(lora), 1.0),))) > 0.2


def test_the_plan_counts_it_beside_the_weights_that_it_adapts(llama_server, narrow, lora):
    with launched(narrow, llama_server, adapters=((str(lora), 1.0),), cpu_moe_layers=1) as running:
        sizes = logged(running)
    for device, tier in running.plan.tiers.items():
        assert 0 < tier.adapters == about(sizes[device, "LoRA"])


@pytest.mark.slow
def test_a_conversation_is_restored_only_with_its_lora(each_engine, narrow, lora):
    flags = (narrow, "--engine", each_engine, "--vram", "0", "-t", "1", *FROM_DISK)
    talk = Talk()
    with serving(*flags, "--lora", lora) as server:
        talk.say(server, words(1, 600))
    with serving(*flags, "--lora", lora) as server:
        again = talk.copy().say(server, "Go on", max_tokens=2)
        expected = talk.copy().say(server, "Go on", max_tokens=2, cache_prompt=False)["message"]
    assert (again["message"], again["cache_n"] >= talk.length) == (expected, True)
    with serving(*flags) as server:
        without = talk.copy().say(server, "Go on", max_tokens=2)
    assert without["cache_n"] == 0
    assert without["message"] != expected


def test_a_state_is_tied_to_the_contents_and_the_scale(narrow, lora, tmp_path):
    def origin(*adapters):
        adapters = tuple((str(path), scale) for path, scale in adapters)
        model = with_companions(locate(str(narrow)), {"adapters": adapters})
        return origin_of(model, "engine", None, Settings(adapters=adapters), rotated=True)

    copy = shutil.copy(lora, tmp_path / "copy.gguf")
    assert origin((copy, 1.0)) == origin((lora, 1.0))
    times, data = copy.stat(), bytearray(copy.read_bytes())
    data[-5] ^= 1
    copy.write_bytes(data)
    os.utime(copy, ns=(times.st_atime_ns, times.st_mtime_ns))
    every = [(), [(lora, 1.0)], [(lora, 0.5)], [(copy, 1.0)], [(lora, 1.0), (lora, 1.0)]]
    assert len({origin(*each) for each in every}) == len(every)


def test_a_server_keeps_to_its_loras_and_notices_new_contents(narrow, lora, tmp_path):
    own, talk = shutil.copy(lora, tmp_path / "own.gguf"), Talk()
    with serving(narrow, "--lora-scaled", own, "0.5", "-t", "1", *FROM_DISK) as server:
        refused = server.complete("Hi", lora=[{"id": 0, "scale": 0}])
        assert (refused.status_code, "cannot change the LoRAs" in refused.text) == (400, True)
        assert server.complete("Hi", lora=[{"id": 0, "scale": 0.5}]).status_code == 200
        assert server.http.post("/lora-adapters", json=[]).status_code == 404
        talk.say(server, words(2, 600))
        once_saved(server, talk)
        models.lora(own, narrow, seed=1)
        engine = server.engine
        engine.kill()
        engine.wait()
        assert talk.say(server, "Go on")["cache_n"] == 0


def test_a_file_that_does_not_suit_is_refused(narrow, dense, gpt_oss, lora, tmp_path):
    (peft := tmp_path / "adapter_model.safetensors").write_bytes(b"\0" * 8 + b'{"a": 1}')
    (cut := tmp_path / "cut.gguf").write_bytes(lora.read_bytes()[:-100])
    for model, path, cause in [
        (narrow, dense, "no LoRA"),
        (narrow, peft, r"safetensors weights\. .*convert_lora_to_gguf"),
        (narrow, cut, "truncated"),
        (gpt_oss, lora, "for the architecture llama, and the model is gpt-oss"),
        (dense, lora, r"attn_q\.weight is 64 x 128, and the model's is 128 x 128"),
        (dense, models.lora(tmp_path / "e.gguf", narrow, "_exps"), "which the model lacks"),
        (lora, lora, "give this file to --lora"),
    ]:
        with pytest.raises(BadInput, match=cause):
            with_companions(locate(str(model)), {"adapters": ((str(path), 1.0),)})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"C:\loras\a.gguf", [(r"C:\loras\a.gguf", 1)]),
        (r"C:\a.gguf:0.5,D:/b.gguf:-1e-1", [(r"C:\a.gguf", 0.5), ("D:/b.gguf", -0.1)]),
        ('"a,b.gguf:2", c.gguf', [("a,b.gguf", 2), ("c.gguf", 1)]),
    ],
)
def test_paths_and_scales_are_told_apart(text, expected):
    assert [*parsers.scaled_paths(text)] == expected
    assert [*parsers.scaled_paths(parsers.write_adapters(expected))] == expected


@pytest.mark.skipif(sys.platform == "win32", reason="there, every absolute path has a colon")
def test_an_emitted_command_has_every_lora_or_is_refused(narrow, lora, tmp_path):
    other = shutil.copy(lora, tmp_path / "b.gguf")
    flags = ("plan", narrow, "--emit", "ini", "--lora", other, "--lora-scaled")
    assert f'lora-scaled = {other}:1.0,"{lora}:0.5"\n' in tightfit(*flags, f"{lora}:0.5").stdout
    colon = shutil.copy(lora, tmp_path / "C:lora.gguf")
    assert "cannot take a path with a colon" in tightfit(*flags, f"{colon}:0.5").stderr


def test_one_file_is_served_with_and_without_and_run_takes_the_right_one(narrow, lora, tmp_path):
    tables = (
        f"[models.poet]\nmodel = '{narrow}'\nlora = '{lora}'\n[models.plain]\nmodel = '{narrow}'"
    )
    (config := tmp_path / "serve.toml").write_text(tables, encoding="utf-8")
    with serving("--config", config, "-t", "1", "--context", "1k") as server:
        poet, plain = (server.complete("Hi", model=name).json() for name in ("poet", "plain"))
        done = tightfit("run", narrow, "Hi", "-n", "2", "--no-stdin")
    assert poet["tokens"] != plain["tokens"]
    assert "it answers with a LoRA" in done.stderr
    assert "Using the server" in done.stderr


@pytest.mark.parametrize("knob", ["adapters", "draft_model"])
@pytest.mark.parametrize("name", ["~nobody-at-all/a.gguf", "a" * 5000, ""], ids=range(3))
def test_a_name_that_is_no_path_is_refused(narrow, knob, name):
    with pytest.raises(BadInput, match=r"no file|is missing|names no model"):
        with_companions(locate(str(narrow)), {knob: KNOBS[knob].parse(name)})


def test_a_profile_holds_only_with_the_same_draft_and_loras():
    pinned = {"adapters": (("a.gguf", 0.5),), "draft_model": "b.gguf", "tensor_split": (3.0, 1.0)}
    assert limits_of(Goal(pinned)) == {"--lora": "a.gguf:0.5", "-md": "b.gguf", "-ts": "(3.0, 1.0)"}
