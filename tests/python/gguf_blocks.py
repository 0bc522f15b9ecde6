"""Weights in GGUF's types. The gguf package decodes every type, but cannot quantize to the K and IQ ones, so there the
blocks are random, with the RMS of the weights that they stand for."""

import functools

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

FLOAT_TYPES = ["F32", "F16", "BF16"]
SIMPLE_TYPES = ["Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0"]
# Where a block has its 16-bit scale, and the multiplier of its minimums.
SCALE_OFFSETS = {
    "Q6_K": [208],
    "Q5_K": [0, 2],
    "Q4_K": [0, 2],
    "Q3_K": [108],
    "Q2_K": [80, 82],
    "IQ4_NL": [0],
    "IQ4_XS": [0],
}
TYPES = [*FLOAT_TYPES, *SIMPLE_TYPES, *SCALE_OFFSETS]


def block_values(kind):
    return gguf.GGML_QUANT_SIZES[Type[kind]][0]


def decode(data, kind):
    return gguf.dequantize(data, Type[kind])


def scaled_blocks(kind, scales, generator):
    """`scales` has a row for each block and a column for each of SCALE_OFFSETS."""
    blocks = generator.integers(0, 256, (len(scales), gguf.GGML_QUANT_SIZES[Type[kind]][1]), dtype=np.uint8)
    for offset, column in zip(SCALE_OFFSETS[kind], np.transpose(scales), strict=True):
        blocks[:, offset : offset + 2] = column.astype(np.float16)[:, None].view(np.uint8)
    return blocks


@functools.cache
def unit_scales(kind):
    """The scales that give a mean of zero and an RMS of one."""

    def values(scales):
        return decode(scaled_blocks(kind, np.tile(scales, (512, 1)), np.random.default_rng(0)), kind)

    scales = [1.0] if len(SCALE_OFFSETS[kind]) == 1 else [1.0, -values([1, 0]).mean() / values([0, 1]).mean()]
    return np.array(scales) / values(scales).std()


def random_blocks(kind, count, rms, generator):
    if kind not in SCALE_OFFSETS:
        return encode(generator.standard_normal((count, block_values(kind)), np.float32) * rms, kind, generator)
    sizes = generator.uniform(0.7, 1.3, (count, 1)) * generator.choice([-rms, rms], (count, 1))
    return scaled_blocks(kind, sizes * unit_scales(kind), generator)


def encode(values, kind, generator):
    """Returns bytes, in an array with the rows of `values`."""
    assert values.shape[-1] % block_values(kind) == 0, f"rows of {values.shape[-1]} are not whole blocks of {kind}"
    if kind not in SCALE_OFFSETS:
        return gguf.quantize(values, Type[kind]).view(np.uint8)
    blocks = random_blocks(kind, values.size // block_values(kind), np.sqrt(np.square(values).mean()), generator)
    return blocks.reshape(*values.shape[:-1], -1)
