"""Makes transformers round as other engines do, so that it can be the peer for `auto` and for an FP8 cache."""

import torch
import torch.nn.functional as F  # noqa: N812
from torch.overrides import TorchFunctionMode

FP8 = torch.float8_e4m3fn
FP8_LARGEST = 448


def in_groups(values, size, quantize):
    """Applies quantize(group, its largest magnitude) along the rows. The last group may be short."""
    groups = F.pad(values.float(), (0, -values.shape[-1] % size)).unflatten(-1, (-1, size))
    rounded = quantize(groups, groups.abs().amax(-1, keepdim=True).clamp(min=1e-30))
    return rounded.flatten(-2)[..., : values.shape[-1]].to(values.dtype)


def as_dynamic_fp8(values):
    """An FP8 checkpoint's `activation_scheme: dynamic`."""
    return in_groups(values, 128, lambda group, top: (group / top * FP8_LARGEST).to(FP8).float() * top / FP8_LARGEST)


def as_in_llama_cpp(kind):
    """How llama.cpp's CPU kernels round the input of a matrix of this type."""
    if kind in ("F32", "F16", "BF16"):
        dtype = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}[kind]
        return lambda values: values.to(dtype).to(values.dtype)
    size = 256 if kind.endswith(("_K", "_XS")) else 32
    return lambda values: in_groups(values, size, lambda group, top: (group / top * 127).round() * top / 127)


def as_fp8_cache(heads):
    def quantize(head, top):
        scale = (top.log2().floor() - 7).exp2()
        return (head / scale).to(FP8).float() * scale

    return in_groups(heads, heads.shape[-1], quantize)


class Rounding(TorchFunctionMode):
    """`of_input(name)` gives the rounding of a matrix's input, or None, and `cache` rounds keys and values."""

    def __init__(self, peer, of_input=lambda _name: None, cache=lambda heads: heads):
        super().__init__()
        self.cache = cache
        # A fused tensor is multiplied one expert at a time, and separate gates and ups as one matrix.
        self.parts = {
            matrix.data_ptr(): (len(matrix), of_input(name))
            for name, tensor in peer.tensors.items()
            if tensor.ndim > 1
            for matrix in tensor.view(-1, *tensor.shape[-2:])
        }

    def linear(self, values, weight, bias=None):
        rows, rounding = self.parts[weight.data_ptr()]
        if rows < len(weight):
            return torch.cat([self.linear(values, weight[:rows]), self.linear(values, weight[rows:])], -1)
        return F.linear(rounding(values) if rounding else values, weight, bias)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.scaled_dot_product_attention:
            args = (args[0], self.cache(args[1]), self.cache(args[2]), *args[3:])
        return (self.linear if function is F.linear else function)(*args, **(kwargs or {}))
