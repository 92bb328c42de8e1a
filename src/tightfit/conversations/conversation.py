"""A saved conversation, and how much of it a prompt can use."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta

from tightfit.conversations.lineage import Lineage
from tightfit.conversations.origin import Origin
from tightfit.conversations.tokens import Tokens, common_prefix

ID = r"[0-9a-f]{12}"
CHECKSUM = r"[0-9a-f]{32}"
# A template ends a prompt with a few tokens, such as `<think>`, that the next turn may not repeat.
_PROMPT_TAIL = 8


def continues(prompt_length: int, common: int) -> bool:
    """Whether a prompt with `common` tokens of an earlier one is its next turn, or asks again."""
    return common > 0 and common >= prompt_length - _PROMPT_TAIL


def last_within(checkpoints: Iterable[int], position: int) -> int:
    return max((each for each in checkpoints if each <= position), default=0)


@dataclass(frozen=True)
class SavedState:
    origin: Origin
    size: int
    checksum: Annotated[str, Meta(pattern=rf"^{CHECKSUM}\Z")]
    # The only earlier positions that the model can go back to. None: it can go back to any.
    checkpoints: tuple[int, ...] | None
    # Of the chat that it was made for. Earlier releases ignore unknown fields only in a state.
    root: str = ""  # as in Lineage
    answer: str = ""
    turn: str = ""
    has_tools: bool = False  # which its record holds


@dataclass(frozen=True)
class Conversation:
    id: Annotated[str, Meta(pattern=rf"^{ID}\Z")]  # it becomes a file's name, as the checksum does
    title: str
    model_name: str
    model: str  # its fingerprint
    length: int
    prompt_length: int  # the tokens after these are the last answer
    state: SavedState | None
    shared: bool = False  # a system prompt, which conversations start from and never replace
    # In our tokens a picture is its digest. From `media_end` on, the engine counts this many more.
    media_end: int = 0
    media_extra: int = 0

    @property
    def state_name(self) -> str | None:
        return f"{self.id}.{self.state.checksum}.state" if self.state else None


@dataclass(frozen=True)
class Saved:
    conversation: Conversation
    tokens: Tokens
    # The index has none of these.
    lineage: Lineage = field(default=Lineage(), compare=False)
    earlier_ids: frozenset[str] = field(default=frozenset(), compare=False)  # when it was asked for
    tools: list[Any] | None = field(default=None, compare=False)

    @property
    def length(self) -> int:
        """In the engine's tokens."""
        return self.conversation.length + self.conversation.media_extra

    @property
    def root(self) -> str:
        return self.conversation.state.root if self.conversation.state else ""

    @property
    def answer(self) -> str:
        return self.conversation.state.answer if self.conversation.state else ""

    @property
    def turn(self) -> str:
        return self.conversation.state.turn if self.conversation.state else ""

    @property
    def size(self) -> int:
        return self.conversation.state.size if self.conversation.state else 0

    @property
    def lacks_checkpoints(self) -> bool:
        return self.conversation.state is not None and self.conversation.state.checkpoints == ()

    def is_continued_by(self, prompt: Tokens) -> bool:
        saved = self.conversation
        return not saved.shared and continues(saved.prompt_length, self.common(prompt))

    def is_replaced_by(self, later: "Saved") -> bool:
        if later.conversation.shared:
            return self.conversation.shared and self.tokens == later.tokens
        return self.leads_to(later.tokens, later.lineage)

    def leads_to(self, prompt: Tokens, lineage: Lineage) -> bool:
        """Whether it is an earlier turn of the prompt's conversation, changed since or not."""
        is_earlier = lineage.follows(self.turn, self.answer, self._dropped(prompt))
        return is_earlier or self.is_continued_by(prompt)

    def is_reworded_by(self, prompt: Tokens, lineage: Lineage) -> bool:
        return lineage.rewords(self.answer, self._dropped(prompt))

    def common(self, prompt: Tokens) -> int:
        return common_prefix(self.tokens, prompt)

    def checkpoints_within(self, prompt: Tokens) -> tuple[int, ...]:
        """Return those that hold nothing but the prompt's start."""
        state, common = self.conversation.state, self.common(prompt)
        # Before the last picture's end, the engine's position is not known.
        position = self._position(common) if common >= self.conversation.media_end else -1
        return tuple(each for each in (state and state.checkpoints) or () if each <= position)

    def reusable(self, prompt: Tokens) -> int:
        """In the engine's tokens. It always computes a prompt's last one."""
        saved, common = self.conversation, min(self.common(prompt), len(prompt) - 1)
        if saved.state is None:
            return 0
        if common == saved.length or saved.state.checkpoints is None:
            return self._position(common)
        return last_within(saved.state.checkpoints, self._position(common))

    def _dropped(self, prompt: Tokens) -> int:
        return self.conversation.prompt_length - self.common(prompt)

    def _position(self, common: int) -> int:
        saved = self.conversation
        return common + (saved.media_extra if common >= saved.media_end else 0)
