"""Write the GGUF: check everything that is cheap to check, then stream the weights."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import psutil

from tightfit import file_ops
from tightfit.files.disk import explain_failures, partial_path, require_space
from tightfit.model.convert.config import read_config
from tightfit.model.convert.files import CONFIG, read_json
from tightfit.model.convert.quantise import quantise
from tightfit.model.convert.safetensors import find_tensors
from tightfit.model.convert.tensors import Piece, Planned, plan_tensors
from tightfit.model.convert.vocabulary import add_vocabulary
from tightfit.units import MiB

_MOST_THREADS = 4
_PIECES_IN_FLIGHT = 16


def converted_size(source_weight_bytes: int) -> int:
    """An upper estimate: Q8_0 takes 53% of 16-bit weights, and norms and tokens a little more."""
    return source_weight_bytes * 55 // 100 + 32 * MiB


def convert(
    folder: Path, target: Path, advance: Callable[[int, int], None] = lambda done, total: None
) -> None:
    """Convert the checkpoint in `folder`. `advance` gets the bytes written, and their total."""
    config = read_config(read_json(folder / CONFIG), str(folder))
    tensors = plan_tensors(config, find_tensors(folder), str(folder))

    writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[config.architecture])
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_name(target.stem.encode(errors="replace").decode())
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    config.add_to(writer)
    add_vocabulary(writer, folder, config.vocabulary)
    for tensor in tensors:
        writer.add_tensor_info(
            tensor.name, tensor.shape, np.dtype(np.float32), tensor.size, tensor.type
        )

    done, total = 0, sum(tensor.size for tensor in tensors)
    partial = partial_path(target)  # the store's lock keeps other writers away
    with explain_failures(target.parent), file_ops.replacing(target, partial):
        file_ops.remove(partial)  # a killed process could not remove it
        require_space(target.parent, total, f"Writing {target.name}")
        with closing(writer):
            writer.write_header_to_file(partial)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        # The writer itself takes only whole tensors, and an embedding can be gigabytes.
        with partial.open("ab") as file, ThreadPoolExecutor(_threads()) as pool:
            for tensor in tensors:
                writer.write_padding(file, file.tell())
                for data in _encode_in_order(pool, tensor):
                    done += file.write(data)
                    advance(done, total)
            writer.write_padding(file, file.tell())


def _threads() -> int:
    return min(psutil.cpu_count(logical=False) or 1, _MOST_THREADS)


def _encode_in_order(pool: ThreadPoolExecutor, tensor: Planned) -> Iterator[bytes]:
    # `pool.map` would run ahead of a slow disk, and hold the whole tensor.
    pending: deque[Future[bytes]] = deque()
    for piece in tensor.pieces:
        pending.append(pool.submit(_encode, piece, tensor.type))
        if len(pending) == _PIECES_IN_FLIGHT:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _encode(piece: Piece, kind: gguf.GGMLQuantizationType) -> bytes:
    if kind is gguf.GGMLQuantizationType.Q8_0:
        return quantise(piece())
    return gguf.quantize(piece(), kind).tobytes()
