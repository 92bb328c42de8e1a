"""Conversations outlive their slot, their engine and their server."""

import base64
import json
import stat
import sys

import pytest

from support import models
from support.command import eventually, serving, tightfit
from support.talk import (
    FROM_DISK,
    Talk,
    bitmap,
    kill_everything,
    once_saved,
    saved,
    warnings,
    words,
)
from tightfit.conversations.prompt import title_of
from tightfit.conversations.store import Store
from tightfit.server.apis.messages_answer import MessagesCall

pytestmark = pytest.mark.usefixtures("fresh_home")


def lost(talk_before, timings):
    """Tokens of the earlier prompt that were computed again."""
    return max(talk_before.length - timings["cache_n"], 0)


@pytest.mark.parametrize(
    ("model", "characters", "flags"),
    [
        ("tiny", 6000, ()),
        ("tiny_mtp", 1000, ()),
        ("gpt_oss", 1000, ()),
        ("granite", 400, ("--expert-cache", "900M")),
    ],
)
@pytest.mark.slow
def test_after_a_kill_the_next_turn_is_that_of_a_server_that_never_stopped(
    request, fresh_home, model, characters, flags
):
    model, talk = request.getfixturevalue(model), Talk()
    with serving(model, *FROM_DISK, *flags) as server:
        talk.say(server, words(1, characters))
        once_saved(server, talk)
        expected = talk.copy().say(server, "And then?", max_tokens=16)
        kill_everything(server)
    with serving(model, *FROM_DISK, *flags) as server:
        answer = talk.copy().say(server, "And then?", max_tokens=16)
        assert server.status()["requests"][0]["restored"]
    assert answer["message"] == expected["message"]
    assert answer["cache_n"] >= 0.99 * talk.length
    if sys.platform != "win32":
        folder = fresh_home / "conversations"
        assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    ("model", "flags"),
    [("tiny", ()), ("dense", ()), ("tiny", ("-np", "2")), ("dense", ("-np", "2", "-kvu"))],
)
@pytest.mark.slow
def test_five_interleaved_conversations_each_keep_their_state(request, model, flags):
    system = {"role": "system", "content": words(9, 100)}
    talks = [Talk([system]) for _ in range(5)]
    with serving(request.getfixturevalue(model), *FROM_DISK, *flags) as server:
        for turn in range(3):
            for number, talk in enumerate(talks):
                before = talk.copy()
                assert lost(before, talk.say(server, words(f"{number} {turn}", 150))) <= 4
        once_saved(server, talks[-1])
        assert len(saved(server)) == 5
        assert warnings(server) == ""


@pytest.mark.parametrize("model", ["tiny", "dense"])
def test_an_edited_or_regenerated_last_turn_starts_from_disk(request, model):
    talk = Talk()
    with serving(request.getfixturevalue(model), *FROM_DISK) as server:
        talk.say(server, words(1, 900))
        first = talk.copy()
        answer = talk.say(server, words(2, 200))
        Talk().say(server, words(3, 100))
        again = talk.copy(without_last=2).say(server, words(2, 200))
        assert lost(talk, again) <= 4
        assert again["message"] == answer["message"]
        Talk().say(server, words(4, 100))
        assert lost(first, talk.copy(without_last=2).say(server, words(5, 200))) == 0
        assert lost(talk, talk.copy().say(server, "The edit did not replace this branch.")) <= 4


def test_new_conversations_share_a_long_system_prompt_on_a_model_that_cannot_rewind(tiny):
    system = [{"role": "system", "content": words(1, 1500)}]
    with serving(tiny, *FROM_DISK, "-ctxcp", "1") as server:  # which soon forgets where it ended
        Talk(system).say(server, words(2, 100))
    with serving(tiny, *FROM_DISK, "-ctxcp", "1") as server:
        for seed in (3, 4):
            assert Talk(system).say(server, words(seed, 100))["cache_n"] > 1500
        assert sum(each["shared"] for each in saved(server)) == 1


def showing(seed):
    url = f"data:image/x-portable-pixmap;base64,{base64.b64encode(bitmap(seed)).decode()}"
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]


@pytest.mark.parametrize(("model", "width"), [("dense", 128), ("tiny", 256)])
def test_pictures_come_back_from_disk_and_are_told_apart(request, tmp_path, model, width):
    projector = models.projector(tmp_path / "mmproj.gguf", width)
    command, talks = (request.getfixturevalue(model), "--mmproj", projector), [Talk(), Talk()]
    with serving(*command, *FROM_DISK) as server:
        for number, talk in enumerate(talks):
            assert talk.say(server, showing(number))["prompt_n"] > 256
    with serving(*command, *FROM_DISK) as server:
        for content in (showing(2), words(1, 40)):
            for talk in talks:
                assert lost(talk.copy(), talk.say(server, content)) <= 4
        assert warnings(server) == ""
    lengths = [
        each["length"] for each in json.loads(tightfit("conversations", "--json").stdout)["saved"]
    ]
    assert lengths == [talk.length + 5 for talk in reversed(talks)]


def test_a_stop_saves_what_is_not_yet_due(dense):
    with serving(dense, *FROM_DISK) as server:
        server.complete(list(range(300, 600)), cache_prompt=True)
    with serving(dense, *FROM_DISK) as server:
        answer = server.complete(list(range(300, 700)), cache_prompt=True).json()
    assert answer["timings"]["cache_n"] == 300


def test_other_settings_recompute_it_under_the_same_id(dense):
    talk = Talk()
    with serving(dense, *FROM_DISK) as server:
        talk.say(server, words(1, 300))
        before = once_saved(server, talk)
    with serving(dense, *FROM_DISK, "--rope-freq-base", "5000") as server:
        assert saved(server) == [before]
        assert talk.say(server, "More.")["cache_n"] == 0
        assert once_saved(server, talk)["id"] == before["id"]
        assert len(saved(server)) == 1


def test_another_engine_recomputes_it_and_then_keeps_it_too(dense, llama_server):
    talk, other = Talk(), ("--engine", llama_server, "--vram", "0")
    flags = (*FROM_DISK, "--context", "2k")
    with serving(dense, *flags) as server:
        talk.say(server, words(1, 300))
    with serving(dense, *flags, *other) as server:
        assert talk.say(server, "More.")["cache_n"] == 0
    with serving(dense, *flags, *other) as server:
        assert lost(talk.copy(), talk.say(server, "More still.")) <= 4
        assert len(saved(server)) == 1


def test_an_engine_that_reuses_nothing_is_named_and_no_longer_written_for(tiny, llama_server):
    talks = [Talk(), Talk()]
    with serving(tiny, *FROM_DISK, "--engine", llama_server, "--vram", "0") as server:
        for turn in range(2):
            for number, talk in enumerate(talks):
                talk.say(server, words(f"{number} {turn}", 100), enable_thinking=False)
        assert "does not reuse this model's saved states" in warnings(server)
        Talk().say(server, "New. " * 30)
    assert "New." not in tightfit("conversations").stdout


def test_a_launch_keeps_the_cache_type_of_the_saved_states(tiny):
    talk = Talk()
    with serving(tiny, *FROM_DISK, "-ctk", "q8_0", "-ctv", "q8_0") as server:
        talk.say(server, words(1, 300))
    with serving(tiny, *FROM_DISK) as server:
        assert "Keeping the q8_0 KV cache" in server.printed
        assert lost(talk.copy(), talk.say(server, "More.")) <= 4
    with serving(tiny, *FROM_DISK, "-ctk", "f16") as server:
        assert server.status()["plan"]["settings"]["kv_v"] == "f16"


def test_a_state_outlives_drafts_and_vision_coming_and_going(tiny_mtp, tmp_path):
    talk, vision = Talk(), ("--mmproj", models.projector(tmp_path / "mmproj.gguf", 256))
    for turn, flags in enumerate(((), ("--spec-type", "none", *vision), ())):
        with serving(tiny_mtp, *FROM_DISK, *flags) as server:
            before, answer = talk.copy(), talk.say(server, words(turn, 200))
            assert lost(before, answer) <= 4
            assert ("draft_n" in answer) == (not flags)
            recomputed = before.say(server, words(turn, 200), cache_prompt=False)
            assert (
                answer["message"]["reasoning_content"] == recomputed["message"]["reasoning_content"]
            )


def test_claude_codes_changing_stamp_is_no_part_of_the_prompt():
    stamp = "x-anthropic-billing-header: cc_version=2.1.1.e51; cc_entrypoint=cli; cch=a5145;"
    call = MessagesCall("/v1/messages", {"system": stamp + "You are; a=b;", "messages": []})
    assert call.request["messages"] == [{"role": "system", "content": "You are; a=b;"}]


def test_claude_codes_reminders_are_no_title():
    said = "<system-reminder>The date.</system-reminder>\nMend the test."
    assert title_of({"messages": [{"role": "user", "content": said}]}) == "Mend the test."


def test_the_quota_evicts_the_oldest_states_before_any_tokens(dense, tmp_path):
    folder, talks = tmp_path / "对话 here", [Talk() for _ in range(4)]
    flags = ("--conversations-dir", folder, "--conversations-size", "1M")  # three of them
    with serving(dense, *FROM_DISK, *flags) as server:
        for number in (0, 1, 2, 0, 3):
            talks[number].say(server, f"{number}" * (5 if talks[number].messages else 520))
        once_saved(server, talks[3])
        expected = [("3", True), ("0", True), ("2", True), ("1", False)]
        eventually(lambda: [(e["title"][0], e["has_state"]) for e in saved(server)] == expected)
        Talk().say(server, words(1, 2500))
        eventually(lambda: "larger --conversations-size" in warnings(server))
        assert len(saved(server)) == 4
    assert len(list(folder.glob("*.state"))) == 3
    records = sorted(folder.glob("*.gz"), key=lambda path: -path.stat().st_mtime_ns)
    Store(folder, sum(path.stat().st_size for path in records[:2])).enforce_quota()
    assert sorted(folder.glob("*.*.*")) == sorted(records[:2])


def test_nothing_is_written_when_it_is_off_or_the_client_wants_no_cache(dense, fresh_home):
    with serving(dense, *FROM_DISK, "--no-conversations") as server:
        Talk().say(server, words(1, 300))
        assert server.status()["conversations"] is None
    assert not (fresh_home / "conversations").exists()
    with serving(dense, *FROM_DISK) as server:
        Talk().say(server, words(1, 300), cache_prompt=False)
    assert "No conversations" in tightfit("conversations").stdout


def test_the_command_lists_exports_and_removes(dense, fresh_home):
    with serving(dense, *FROM_DISK) as server:
        Talk().say(server, "First \x1b[2J one\n" + words(1, 100))
        generated = server.complete(list(range(300, 400)), cache_prompt=True).json()["tokens"]
    raw, chat = json.loads(tightfit("conversations", "--json").stdout)["saved"]
    assert f"dense  First [2J one {words(1, 10)}" in tightfit("conversations", "list").stdout
    exported = json.loads(tightfit("conversations", "export", raw["id"]).stdout)
    assert exported["tokens"] == [*range(300, 400), *generated[:-1]]

    assert tightfit("conversations", "remove", chat["id"], "nosuch").returncode == 2
    assert tightfit("conversations", "remove").returncode == 2
    assert tightfit("conversations", "remove", chat["id"][:8]).stderr == "Removed 1 of 2.\n"
    foreign = fresh_home / "conversations" / "notes.state"
    foreign.touch()
    assert tightfit("conversations", "remove", "--all").stderr == "Removed 1 of 1.\n"
    left = {path.name for path in foreign.parent.iterdir()} - {"index.lock"}
    assert left == {"index.sqlite", "notes.state"}
    assert b"First" not in (foreign.parent / "index.sqlite").read_bytes()
