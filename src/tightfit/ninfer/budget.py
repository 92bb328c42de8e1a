"""NInfer's memory, term by term, for Qwen3.8-27B."""

from dataclasses import astuple, dataclass

from tightfit.ninfer.model import Weights
from tightfit.plan.plan import Budget, Tier
from tightfit.settings import Settings
from tightfit.units import MiB, round_up

TRAINED_CONTEXT = 262_144
PAGE = 64  # tokens
KV_DTYPES = {"f16": "bf16", "bf16": "bf16", "q8_0": "int8", "q4_0": "q4"}  # ours, and NInfer's
CUDA_OVERHEAD = 276 * MiB  # taken before the engine looks at what is free
_PROCESS = 512 * MiB  # a guess at the RAM of tightfit, the CUDA runtime and the tokenizer

_ATTENTION_LAYERS, _RECURRENT_LAYERS = 16, 48
_KV_PER_TOKEN = {"bf16": 4096, "int8": 2112, "q4": 1088}  # in each layer
_STATE_PER_LAYER = 3_145_728 + 61_440
_REPLAY_PER_TOKEN = 37_248  # in each layer that keeps one
_SMALL_BUFFERS, _SMALL_PER_DRAFT = 1_655_200, 500_000  # fitted at three drafts
_TEXT_WORKSPACE, _TEXT_WORKSPACE_WITH_VISION = 135_752, 135_768  # for each token of a chunk
_VISION_WORKSPACE, _VISION_OUTPUT = 67_745, 10_240  # for each token of a picture
_GRAPHS, _LONG_DRAFT_GRAPHS, _SHORT_CONTEXT = 12 * MiB, 82 * MiB, 4096


@dataclass(frozen=True)
class Reservation:
    """What the engine sets aside after the weights, and refuses to start without."""

    kv: int
    draft_kv: int
    state: int
    replay: int
    small_buffers: int
    workspace: int
    vision_output: int
    graphs: int

    @property
    def total(self) -> int:
        return sum(astuple(self))


def kv_capacity(settings: Settings) -> int:
    """In whole pages, of which each slot needs one."""
    pages = round_up(settings.context, PAGE) * (1 if settings.kv_unified else settings.slots)
    return max(pages, PAGE * settings.slots)


def reservation_for(settings: Settings) -> Reservation:
    drafts, slots, pictures = settings.draft_tokens, settings.slots, settings.vision_tokens or 0
    capacity, per_token = kv_capacity(settings), _KV_PER_TOKEN[KV_DTYPES[settings.kv_k]]
    replayed_layers = _RECURRENT_LAYERS if settings.cuda_graphs else 2
    text_workspace = _TEXT_WORKSPACE_WITH_VISION if pictures else _TEXT_WORKSPACE
    graphs = _LONG_DRAFT_GRAPHS if drafts and settings.context > _SHORT_CONTEXT else _GRAPHS
    return Reservation(
        kv=capacity * _ATTENTION_LAYERS * per_token,
        draft_kv=(capacity + slots * PAGE * (drafts >= 2)) * per_token if drafts else 0,
        state=slots * _RECURRENT_LAYERS * _STATE_PER_LAYER,
        replay=slots * (drafts + 1) * _REPLAY_PER_TOKEN * replayed_layers if drafts else 0,
        small_buffers=slots * (_SMALL_BUFFERS + drafts * _SMALL_PER_DRAFT),
        workspace=max(settings.ubatch * text_workspace, pictures * _VISION_WORKSPACE),
        vision_output=pictures * _VISION_OUTPUT,
        graphs=slots * graphs if settings.cuda_graphs else 0,
    )


@dataclass(frozen=True)
class Room:
    """A model's weights, and the memory that there is for them and the rest."""

    weights: Weights
    vram: int
    ram: int

    def budget(self, settings: Settings) -> Budget:
        weights, terms = self.weights, reservation_for(settings)
        on_host = weights.embeddings if settings.host_embeddings else 0
        mtp = weights.mtp if settings.draft_tokens else 0
        gpu = Tier(
            self.vram,
            weights=weights.text + weights.embeddings - on_host + mtp,
            kv=terms.kv,
            state=terms.state,
            compute=terms.workspace + terms.small_buffers + terms.graphs,
            draft=terms.draft_kv + terms.replay,
            vision=terms.vision_output,
            other=CUDA_OVERHEAD,
        )
        vision = weights.vision if settings.vision else 0  # which the card reads where it lies
        ram = Tier(self.ram, weights=on_host, vision=vision, other=_PROCESS)
        return Budget(ram, (gpu,), reservation=terms.total)
