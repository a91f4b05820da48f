"""What each weight format's bits mean, described once for NumPy and for kernels alike."""

from canter.quant.format import Block, Field, Float, Format, Quantized, Separate
from canter.quant.formats import BF16, F16, F32, FORMATS
from canter.quant.weight import Weight

__all__ = ["BF16", "F16", "F32", "FORMATS", "Block", "Field", "Float", "Format", "Quantized", "Separate", "Weight"]
