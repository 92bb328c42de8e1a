"""Whether a model has MTP blocks to draft with, in its own file or in one that goes with it."""

from tightfit.families import family_of
from tightfit.model.attention import ASSISTANT, COMPRESSING
from tightfit.model.keys import Keys
from tightfit.model.model import File, Model

# The engine skips their MTP tensors, and has no graph for them.
_WITHOUT_A_GRAPH = (
    *("bailingmoe2", "deepseek41", "dots3note", "exaone-moe", "exaone4", "glm4"),
    *("mistral4", "nemotron_h"),
)


def main_blocks(model: Model) -> int:
    """Count the blocks that every token passes through. MTP blocks follow them."""
    keys = Keys(model.shards[0])
    blocks = keys.number("block_count")
    stated = blocks - keys.number("nextn_predict_layers")
    # Early DeepSeek-V4 files have the key, but count no MTP block.
    miscounted = keys.architecture in COMPRESSING and _projection(stated) not in model.tensors
    return blocks if miscounted else stated


def has_graph(model: Model) -> bool:
    return model.architecture not in _WITHOUT_A_GRAPH


def has_own_blocks(model: Model) -> bool:
    """The key alone proves nothing: a file may be stripped of the tensors, and keep it."""
    first = main_blocks(model)
    counted = first < Keys(model.shards[0]).number("block_count")
    return counted and _projection(first) in model.tensors


def wants_draft_file(model: Model) -> bool:
    is_chat = family_of(model).takes_draft_files and not model.pooling
    return is_chat and has_graph(model) and not has_own_blocks(model)


def drafts_for(draft: File, model: Model) -> bool:
    """Whether `draft` holds MTP blocks alone, and those fit the model."""
    theirs, ours = Keys(draft), Keys(model.shards[0])
    tensors = {tensor.name: tensor for tensor in draft.header.tensors}
    embeddings = tensors.get("token_embd.weight"), model.tensors.get("token_embd.weight")
    words = {tensor.shape[-1] if tensor else None for tensor in embeddings}
    if not draft.is_draft or len(words) > 1 or not draft_blocks(draft):
        return False
    if (theirs.architecture, ours.architecture) == (ASSISTANT, "gemma4"):
        return theirs.number("embedding_length_out") == ours.number("embedding_length")
    return (
        theirs.architecture == ours.architecture
        and theirs.number("embedding_length") == ours.number("embedding_length")
        and draft_blocks(draft).start == main_blocks(model)
        and _projection(main_blocks(model)) in tensors
    )


def draft_blocks(draft: File) -> range:
    keys = Keys(draft)
    blocks = keys.number("block_count")
    count = keys.number("nextn_predict_layers")
    is_plausible = count <= min(blocks, len(draft.header.tensors))
    return range(blocks - count, blocks) if is_plausible else range(0)


def _projection(block: int) -> str:
    return f"blk.{block}.nextn.eh_proj.weight"
