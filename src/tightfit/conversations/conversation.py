"""A saved conversation, and how much of it a prompt can use."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from tightfit.conversations.origin import Origin
from tightfit.conversations.tokens import Tokens, common_prefix

ID = r"[0-9a-f]{12}"
CHECKSUM = r"[0-9a-f]{32}"
# A template ends a prompt with a few tokens, such as `<think>`, that the next turn may not repeat.
_PROMPT_TAIL = 8


def continues(prompt_length: int, common: int) -> bool:
    """Whether a prompt with `common` tokens of an earlier one is its next turn, or asks again."""
    return common > 0 and common >= prompt_length - _PROMPT_TAIL


@dataclass(frozen=True)
class State:
    origin: Origin
    size: int
    checksum: Annotated[str, Meta(pattern=rf"^{CHECKSUM}\Z")]
    # The only earlier positions that the model can go back to. None: it can go back to any.
    checkpoints: tuple[int, ...] | None


@dataclass(frozen=True)
class Conversation:
    id: Annotated[str, Meta(pattern=rf"^{ID}\Z")]  # it becomes a file's name, as the checksum does
    title: str
    model_name: str
    model: str  # its fingerprint
    length: int
    prompt_length: int  # the tokens after these are the last answer
    state: State | None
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

    @property
    def size(self) -> int:
        return self.conversation.state.size if self.conversation.state else 0

    @property
    def lacks_checkpoints(self) -> bool:
        return self.conversation.state is not None and self.conversation.state.checkpoints == ()

    def is_continued_by(self, prompt: Tokens) -> bool:
        saved = self.conversation
        return not saved.shared and continues(saved.prompt_length, self.common(prompt))

    def common(self, prompt: Tokens) -> int:
        return common_prefix(self.tokens, prompt)

    def reusable(self, prompt: Tokens) -> int:
        """In the engine's tokens. It always computes a prompt's last one."""
        saved, common = self.conversation, min(self.common(prompt), len(prompt) - 1)
        if saved.state is None:
            return 0
        position = common + (saved.media_extra if common >= saved.media_end else 0)
        if common == saved.length or saved.state.checkpoints is None:
            return position
        return max((point for point in saved.state.checkpoints if point <= position), default=0)
