"""Run one repetition of a workload, so that no cache does the work that is timed."""

import secrets
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from tightfit.errors import BadInput, EngineError
from tightfit.measure import corpus
from tightfit.measure.ids import Ids
from tightfit.measure.sample import Sample
from tightfit.measure.target import Target
from tightfit.measure.workload import PROMPTS, Workload

WARM_UP_REPETITION = 10_000  # whose text no timed repetition has
_DEPTH_SEED, _FIRST_PROMPT_SEED = 0, 1
_CALIBRATION_CHARACTERS = 4000
_SECTIONS_AT_ONCE = 8
_SALT_TOKENS = 8  # a single one would often be that of an earlier run
_GO_ON = "\n\nContinue this text at length."
_TOLERATED = 0.1  # of a prompt's tokens, between those meant and those computed


class _Gauge(NamedTuple):
    characters_per_token: float
    framing: int = 0  # tokens of the template and the instruction


class WorkloadRunner:
    def __init__(self, target: Target, ids: Ids | None = None) -> None:
        self.target, self._ids = target, ids
        if ids and not target.takes_tokens:
            raise BadInput("This server takes no token ids. Leave out --corpus.")
        self._depth_tokens: list[int] = []
        self._salt = self._fresh_start()

    def source_of(self, workload: Workload) -> str:
        """Through a chat template the lengths are only close, so that is another workload."""
        as_text = workload.source == corpus.NAME and not self.target.takes_tokens
        return f"{corpus.NAME} as chat" if as_text else workload.source

    def run(self, workload: Workload, repetition: int) -> Sample:
        """Each repetition has its own text and seed, which no cache of experts or drafts knows."""
        if prompt := PROMPTS.get(workload.source):
            extras = {"seed": repetition, "cache_prompt": False}
            text = prompt if self.target.takes_tokens else self._fresh_start() + prompt
            return self.target.chat(text, workload.n_gen, **extras)[0]
        if self.target.takes_tokens:
            return self._as_tokens(workload, repetition)
        return self._as_chat(workload, repetition)

    def text(self, tokens: int, seed: int) -> str:
        """Of about that many tokens."""
        return corpus.text(round(max(tokens, 0) * self._gauge.characters_per_token), seed)

    def tokens(self, seed: int) -> Iterator[int]:
        """A piece at a time, since some tokenisers take minutes over a long text."""
        sections = corpus.sections(seed)
        while True:
            if not (piece := self.target.tokenize("".join(islice(sections, _SECTIONS_AT_ONCE)))):
                raise EngineError("The server turns text into no tokens.")
            yield from piece

    def prompt(self, length: int, repetition: int) -> list[int]:
        """Returns the tokens that this repetition sends after the depth."""
        return [*islice(self.tokens(_FIRST_PROMPT_SEED + repetition), length)]

    def _as_tokens(self, workload: Workload, repetition: int) -> Sample:
        depth, length = workload.n_depth, max(workload.n_prompt, 1)
        before, prompt = self._token_parts(depth, length, repetition)
        if before:  # which also drops what the last repetition left after it
            self.target.complete(before, 0, repetition, reuse=True)
            if not self.target.is_ours:  # it may have saved the whole prompt in an earlier run
                prompt[:_SALT_TOKENS] = (secrets.choice(before) for _ in prompt[:_SALT_TOKENS])
        sample = self.target.complete(
            before + prompt, max(workload.n_gen, 1), repetition, reuse=depth > 0
        )
        return _checked(sample, workload)

    def _token_parts(self, depth: int, length: int, repetition: int) -> tuple[list[int], list[int]]:
        if self._ids:
            if len(ids := self._ids.tokens) < depth + length:
                raise BadInput(f"--corpus has {len(ids):,} ids, and {depth + length:,} are needed.")
            return ids[:depth], ids[depth : depth + length]
        if len(self._depth_tokens) < depth:
            self._depth_tokens = [*islice(self.tokens(_DEPTH_SEED), depth)]
        return self._depth_tokens[:depth], self.prompt(length, repetition)

    def _as_chat(self, workload: Workload, repetition: int) -> Sample:
        before = ""
        if workload.n_depth:
            before = self._salt + self.text(workload.n_depth, _DEPTH_SEED)
            self.target.chat(before + self._fresh_start(), 1)  # NInfer fails on an exact repeat
        length = workload.n_prompt - self._gauge.framing
        prompt = self._fresh_start() + self.text(length, _FIRST_PROMPT_SEED + repetition)
        generate = max(workload.n_gen, 1)
        sample, _ = self.target.chat(
            before + prompt + _GO_ON, generate, seed=repetition, ignore_eos=True
        )
        reused, meant = sample.cached_tokens or 0, workload.n_depth + workload.n_prompt
        if (
            abs(reused + sample.prompt_tokens - meant)
            > 2 * _TOLERATED * meant + self._gauge.framing
        ):
            raise EngineError(
                f"The server counted {reused + sample.prompt_tokens:,} prompt tokens where about "
                f"{meant:,} were sent. It may cut long prompts: give it a larger context."
            )
        if workload.n_depth - reused > _TOLERATED * (workload.n_depth + workload.n_prompt):
            return replace(sample, prefill_seconds=0)  # how much it computed is not known, or wrong
        return sample

    @cached_property
    def _gauge(self) -> _Gauge:
        text = corpus.text(_CALIBRATION_CHARACTERS, _DEPTH_SEED)
        if self.target.takes_tokens:
            text = corpus.text(2 * len(text), _DEPTH_SEED)
            return _Gauge(len(text) / len(self.target.tokenize(text)))
        samples = [
            self.target.chat(self._fresh_start() + each + _GO_ON, 1)[0] for each in ("", text)
        ]
        template, whole = (each.prompt_tokens + (each.cached_tokens or 0) for each in samples)
        if whole <= template:
            raise EngineError("The server does not count a prompt's tokens. Use --suite short.")
        return _Gauge(len(text) / (whole - template), template)

    @staticmethod
    def _fresh_start() -> str:
        """Words that no cached prompt begins with."""
        return f"[{secrets.token_hex(3)}] "


def _checked(sample: Sample, workload: Workload) -> Sample:
    meant = workload.n_prompt
    if meant and abs(sample.prompt_tokens - meant) > _TOLERATED * meant + 2:
        raise EngineError(
            f"The server computed {sample.prompt_tokens:,} prompt tokens where {meant:,} were to "
            "be timed. Its prompt cache gave more or less than the depth; measure without -d."
        )
    return sample
