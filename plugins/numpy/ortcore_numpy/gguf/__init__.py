"""GGUF's block formats, as the standard's DequantizePacked defines them."""

from ortcore_numpy.gguf import codebook_formats, scaled_formats
from ortcore_numpy.gguf.blocks import FORMATS

__all__ = ["FORMATS", "codebook_formats", "scaled_formats"]
