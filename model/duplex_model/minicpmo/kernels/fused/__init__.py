"""The kernels in Triton. `plain` documents each operation.

No kernel is compiled for a batch's size, and lengths come from device memory. So one compiled kernel serves many
batches, and a captured graph stays right when lengths change.
"""

from duplex_model.minicpmo.kernels.fused.attention import attend, self_attend
from duplex_model.minicpmo.kernels.fused.products import add_product, normed_product, product, rms_norm

__all__ = ["add_product", "attend", "normed_product", "product", "rms_norm", "self_attend"]
