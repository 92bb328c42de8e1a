"""Long work costs few writes, pushes nothing out, and survives edits and kills."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle, pairwise

import httpx2
import pytest

from support.agent_work import TOOLS, ask, grown, pruned_history, total, written
from support.command import eventually, serving, tightfit
from support.talk import FROM_DISK, Talk, kill_everything, once_saved, saved, warnings, words
from tightfit.conversations.store import Store

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_home")]
LONGER = (*FROM_DISK, "--context", "16k")


def paced(**constants):
    """The command, with other constants for the pace of saves."""
    setting = f"from tightfit.conversations import pace; vars(pace).update({constants})"
    return [sys.executable, "-c", f"{setting}; from tightfit.cli import main; main()"]


HASTY = paced(_LEAST_READING_SECONDS=0.2, _READING_BYTES_PER_SECOND=1e12)
SLOW = paced(_FIRST_PAUSE=300)


def restores(server):
    return sum(each["restored"] for each in server.status()["requests"])


def count_saved():
    return json.loads(tightfit("conversations", "--json").stdout)["count"]


def odds(server, messages):
    """How many tokens were reused, and the log odds of the answer's likeliest first ones."""
    request = {"messages": messages, "max_tokens": 1, "logprobs": True, "top_logprobs": 5}
    answer = server.http.post("/v1/chat/completions", json=request).json()
    (first,) = answer["choices"][0]["logprobs"]["content"]
    return answer["timings"]["cache_n"], [each["logprob"] for each in first["top_logprobs"]]


@pytest.mark.skipif(sys.platform == "darwin", reason="counts a process's writes")
@pytest.mark.parametrize(
    "side", [lambda turn: "hi", lambda turn: words(f"title {turn}", 200)], ids=["hi", "title"]
)
def test_a_side_request_after_each_turn_costs_no_save(tiny, side):
    with serving(tiny, *LONGER) as server:
        before = written(server)
        talk, _ = grown(server, 30, lambda turn: Talk().say(server, side(turn)))
        once_saved(server, talk)
        assert written(server) - before < 100e6
        assert not any(each["restored"] for each in server.status()["requests"][:40])
        assert warnings(server) == ""


@pytest.mark.parametrize("model", ["tiny_mtp", "gpt_oss", "dense"])
def test_a_side_request_changes_no_answer(request, model, tmp_path):
    def run(flag, seed, *sides):
        flags = ("--context", "2k", flag, "--conversations-dir", tmp_path / f"{flag}{seed}")
        with serving(request.getfixturevalue(model), *FROM_DISK, *flags) as server:
            talk = Talk()
            talk.say(server, words(seed, 900), max_tokens=1)
            answers = [odds(server, [{"role": "user", "content": side}])[1] for side in sides]
            return odds(server, [*talk.messages, {"role": "user", "content": "More."}]), answers

    main, side = run("--side-slot", 1, words("side", 100))
    assert main == run("--no-side-slot", 1)[0]
    assert side == run("--side-slot", 2, words("side", 100))[1]


@pytest.mark.parametrize("model", ["tiny", "gpt_oss"])
def test_a_state_is_the_same_with_and_without_the_side_slot(request, model):
    talk = Talk()
    for turn, flag in enumerate(("--no-side-slot", "--side-slot", "--no-side-slot")):
        with serving(request.getfixturevalue(model), *FROM_DISK, flag) as server:
            before = talk.length
            assert talk.say(server, words(turn, 300))["cache_n"] >= before - 5


def test_a_short_chat_beside_a_long_one_is_kept_from_its_second_turn(tiny):
    long, short = Talk(), Talk()
    with serving(tiny, *FROM_DISK) as server:
        long.say(server, words(1, 3000))
        for turn in range(3):
            before = short.length
            assert short.say(server, words(f"short {turn}", 100))["cache_n"] >= before - 4
            if turn:
                assert long.say(server, "Go on.")["cache_n"] > 3000
                assert not server.status()["requests"][0]["restored"]
        Talk().say(server, words("last", 100))
    assert count_saved() == 3


@pytest.mark.parametrize("goes_on", [False, True])
@pytest.mark.parametrize("by", ["page", "command"])
def test_a_removed_conversation_comes_back_only_with_a_further_turn(dense, by, goes_on):
    talk = Talk()
    with serving(dense, *FROM_DISK, command=SLOW) as server:
        talk.say(server, words(1, 500))
        id = once_saved(server, talk)["id"]
        talk.say(server, "More.")
        if by == "page":
            server.http.delete(f"/tightfit/conversations/{id}").raise_for_status()
        else:
            assert tightfit("conversations", "remove", id).returncode == 0
        if goes_on:
            talk.say(server, "Still more.")
    assert count_saved() == goes_on


@pytest.mark.skipif(sys.platform == "darwin", reason="counts a process's writes")
@pytest.mark.parametrize("ending", ["reminder", "question"])
def test_an_ending_that_is_sent_only_once_costs_no_save(tiny, ending):
    messages = [{"role": "user", "content": words("task", 300)}]
    with serving(tiny, *LONGER) as server:
        before = written(server)
        for turn in range(30):
            messages.append({"role": "assistant", "content": f"Step {turn} is done."})
            if ending == "question":
                ask(server, [*messages, {"role": "user", "content": "What may the user ask next?"}])
            messages.append({"role": "user", "content": words(turn, 60)})
            reminder = [{"role": "system", "content": "Mind the format of edits."}]
            timings = ask(server, messages + reminder * (ending == "reminder"))
            assert timings["prompt_n"] < 700
        assert written(server) - before < 100e6
    assert count_saved() <= 2


def test_an_edit_keeps_a_branch_whose_last_exchange_repeats_an_earlier_one(dense):
    def chat(*texts):
        roles = cycle(("user", "assistant"))
        return [{"role": role, "content": text} for text, role in zip(texts, roles, strict=False)]

    start = (words(1, 300), "Done.", "Go on.", words(2, 100))
    with serving(dense, *FROM_DISK) as server:
        ask(server, chat(*start, words(3, 300), "Done.", "Go on."))
        ask(server, chat(*start, "Another way."))
    assert count_saved() == 2


def test_several_answers_at_once_do_not_use_the_side_slot(dense):
    with serving(dense, *FROM_DISK, "--side-slot") as server:
        refusal = server.complete("Hi", n=2)
    assert (refusal.status_code, "-np" in refusal.text) == (400, True)


def test_a_side_request_that_runs_long_costs_only_a_restore(dense):
    talk = Talk()
    with serving(dense, *FROM_DISK, "--context", "2k") as server:
        talk.say(server, words(1, 1200))
        once_saved(server, talk)
        assert Talk().say(server, "hi", max_tokens=1500, ignore_eos=True)["predicted_n"] == 1500
        assert talk.say(server, "More.")["cache_n"] > 1200


def test_several_prompts_that_each_fill_the_context_still_get_answers(dense):
    prompts = [[each] * 1500 for each in (400, 500)]
    with serving(dense, *FROM_DISK, "--context", "2k", "--side-slot") as server:
        assert [each["tokens_evaluated"] for each in server.complete(prompts).json()] == [1500] * 2


@pytest.mark.parametrize("cache", ["0", "256"])
def test_conversations_that_fit_a_shared_context_together_stay(dense, cache):
    talks = [Talk() for _ in range(3)]
    with serving(dense, "-np", "3", "-kvu", "--context", "2k", "-cram", cache) as server:

        def turn(number, characters=20):
            before = talks[number].length
            assert (
                talks[number].say(server, words(f"{number} {before}", characters))["cache_n"]
                >= before
            )

        for characters in (700, 20, 20):
            turn(0, characters), turn(1, characters)
        assert restores(server) == 0
        turn(2, 900)  # for which the first has to leave
        turn(1)
        assert restores(server) == 0
        turn(0)
        assert restores(server) == 1


@pytest.mark.parametrize("role", ["tool", "user"])
@pytest.mark.parametrize("model", ["tiny", "dense"])
def test_an_agent_that_prunes_evicts_nobody(request, model, role, fresh_home):
    others, quota = [Talk() for _ in range(3)], "40M" if model == "tiny" else "5M"
    with serving(
        request.getfixturevalue(model), *FROM_DISK, "--conversations-size", quota
    ) as server:
        for number, talk in enumerate(others):
            talk.say(server, words(number, 500))
        for turns in range(1, 25):
            assert ask(server, pruned_history(turns, role))["cache_n"] > 1200 or turns == 1
        for talk in others:
            assert talk.copy().say(server, "Go on.", max_tokens=1)["cache_n"] > 500
        assert len(eventually(lambda: [e for e in saved(server) if e["length"] > 1300])) == 1
        assert warnings(server) == ""


def test_on_a_hybrid_model_the_reuse_follows_the_pruning(tiny):
    with serving(tiny, *FROM_DISK) as server:
        reused = [ask(server, pruned_history(turns))["cache_n"] for turns in range(1, 25)]
    assert reused[-1] > reused[4] + 500


def test_an_agent_whose_turns_all_look_like_edits_loses_its_own_states_first(dense):
    others = [Talk() for _ in range(3)]
    with serving(dense, *FROM_DISK, "--conversations-size", "5M") as server:
        for number, talk in enumerate(others):
            talk.say(server, words(number, 500))
        for turn in range(10):
            ask(
                server,
                [
                    *pruned_history(0),
                    {"role": "assistant", "content": words(turn, 200)},
                    {"role": "user", "content": "Go on."},
                ],
            )
        for talk in others:
            assert talk.copy().say(server, "Go on.", max_tokens=1)["cache_n"] > 500


@pytest.mark.parametrize(
    ("model", "flags"), [("tiny", ()), ("tiny", ("-ctxcp", "2")), ("gpt_oss", ())]
)
def test_an_edit_at_any_turn_reuses_half_of_what_is_before_it(request, model, flags):
    with serving(request.getfixturevalue(model), *LONGER, *flags) as server:
        talk, lengths = grown(server, 60)
        for turn in range(59, 8, -1) if not flags else range(9, 60, 7):
            answer = Talk(talk.messages[: 2 * turn]).say(server, "Another way.")
            assert answer["cache_n"] >= (lengths[turn] - 100) / 2, turn
        assert talk.say(server, "The first way again.")["cache_n"] >= lengths[-1] - 5
        assert warnings(server) == ""


# A restore puts a window's cells in another order, so its sums round differently.
@pytest.mark.parametrize(("model", "rounding"), [("tiny", 0), ("gpt_oss", 0.2)])
def test_a_checkpoint_from_an_earlier_state_gives_the_odds_that_it_gave(
    request, model, rounding, tmp_path
):
    command = (request.getfixturevalue(model), *FROM_DISK, "-ctxcp", "2")
    messages, turns = [], []
    with serving(*command, "--conversations-dir", tmp_path) as server:
        for turn in range(25):
            messages = [*messages, {"role": "user", "content": words(turn, 90)}]
            turns.append((messages, *odds(server, messages)))
            messages = [*messages, {"role": "assistant", "content": "Yes."}]
    (entry,) = Store(tmp_path).newest_first()
    old = entry.conversation.state.checkpoints[:-3]
    assert len(old) >= 2
    with serving(*command, "--conversations-dir", tmp_path) as server:
        for position in reversed(old):
            messages, _, first = next(t for t, u in pairwise(turns) if u[1] >= position - 1)
            reused, again = odds(server, messages)
            assert reused == pytest.approx(position, abs=1)
            assert again == pytest.approx(first, abs=rounding)
            assert again != pytest.approx(turns[0][2], abs=rounding)


def test_checkpoints_are_kept_beside_the_drafts_of_a_newer_engine(tiny_mtp, further_server):
    with serving(tiny_mtp, *FROM_DISK, "--engine", further_server, "-ctxcp", "3") as server:
        talk, lengths = grown(server, 20)
        assert Talk(talk.messages[:18]).say(server, "Another way.")["cache_n"] >= lengths[8] / 2
        assert talk.say(server, "The first way again.")["cache_n"] >= lengths[-1] - 4
        assert warnings(server) == ""


@pytest.mark.parametrize("model", ["tiny", "dense"])
def test_a_kill_within_a_long_prompt_keeps_what_was_saved_of_it(request, model):
    model, prompt = request.getfixturevalue(model), [300 + n % 700 for n in range(30_000)]
    flags = (*FROM_DISK, "--context", "32k", "-b", "512", "-t", "1")

    def send():
        with suppress(httpx2.TransportError):
            server.complete(prompt, cache_prompt=True)

    with serving(model, *flags, command=HASTY) as server:
        (client := threading.Thread(target=send)).start()
        (part,) = eventually(lambda: saved(server), 120)
        kill_everything(server)
        client.join()
    assert part["length"] < len(prompt)
    with serving(model, *flags) as server:
        timings = server.complete(prompt[: part["length"] + 4096], cache_prompt=True).json()[
            "timings"
        ]
    assert timings["cache_n"] >= part["length"]


@pytest.mark.parametrize("streams", [False, True])
def test_saves_within_a_prompt_change_neither_its_answer_nor_its_counts(tiny, streams):
    messages = [
        {"role": "system", "content": words(1, 7000)},
        {"role": "user", "content": words(2, 8000)},
    ]
    request = {"messages": messages, "max_tokens": 8, "temperature": 0, "stream": streams}
    with serving(tiny, *LONGER, "-b", "512", "-t", "1", command=HASTY) as server:
        with ThreadPoolExecutor(1) as client:
            answer = client.submit(server.http.post, "/v1/chat/completions", json=request)
            eventually(lambda: any(7100 < each["length"] < 15_000 for each in saved(server)))
        text, (entry,) = answer.result().text, server.status()["requests"]
        again = server.http.post(
            "/v1/chat/completions", json=request | {"cache_prompt": False}
        ).text

    def thoughts(body):
        chunks = [
            json.loads(line.removeprefix("data: ")) for line in body.splitlines() if "{" in line
        ]
        parts = (
            each.get("delta") or each.get("message") or {} for c in chunks for each in c["choices"]
        )
        return "".join(part.get("reasoning_content", "") for part in parts)

    assert thoughts(text) == thoughts(again) != ""
    assert (entry["reused_tokens"], entry["timings"]["prompt_n"]) == (0, entry["prompt_tokens"])


def test_a_system_prompt_that_this_request_computed_does_not_count_as_reused(tiny):
    with serving(tiny, *FROM_DISK) as server:
        request = {"messages": pruned_history(0), "max_tokens": 1}
        usage = server.http.post("/v1/chat/completions", json=request).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 0
        assert server.status()["requests"][0]["reused_tokens"] == 0
        eventually(lambda: any(each["shared"] for each in saved(server)))


@pytest.mark.parametrize("restarts", [False, True])
def test_a_summary_without_the_tools_does_not_read_it_all_again(tiny, templates, restarts):
    command = (tiny, *FROM_DISK, "--chat-template-file", templates / "Qwen3.5-4B.jinja")
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": words(1, 2000)},
    ]
    summary = [
        *messages,
        {"role": "assistant", "content": "Done."},
        {"role": "user", "content": "Sum up."},
    ]
    with serving(*command) as server:
        first = ask(server, messages, tools=TOOLS)
        second = restarts or ask(server, summary)
    with serving(*command) as server:
        second = ask(server, summary) if restarts else second
        other = ask(
            server, [messages[0], {"role": "user", "content": words(2, 2000)}, *summary[2:]]
        )
    assert second["cache_n"] >= total(first) - 8
    assert total(other) < total(second) - 500  # which never had tools


def test_the_tools_stay_out_where_they_would_not_fit(tiny, templates):
    command = (
        tiny,
        *FROM_DISK,
        "--context",
        "4k",
        "--chat-template-file",
        templates / "Qwen3.5-4B.jinja",
    )
    messages = [{"role": "user", "content": words(1, 2500)}]
    with serving(*command) as server:
        ask(server, messages, tools=TOOLS)
        later = [
            {"role": "assistant", "content": words(2, 1000)},
            {"role": "user", "content": "Sum up."},
        ]
        assert total(ask(server, [*messages, *later])) < 3700
