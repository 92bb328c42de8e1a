"""Convert a Llama or Granite MoE checkpoint from safetensors to a Q8_0 GGUF, without torch."""

from tightfit.model.convert.config import check_convertible
from tightfit.model.convert.files import source_files
from tightfit.model.convert.write import convert, converted_size

__all__ = ["check_convertible", "convert", "converted_size", "source_files"]
