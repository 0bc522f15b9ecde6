"""Stores a tiny model in each kind of file. A file holds every type of its kind, so one server meets them all."""

import itertools
import json
import re
from dataclasses import replace

import gguf
import torch
from safetensors.torch import load_file, save_file

from error_table import Checkpoint
from gguf_blocks import TYPES
from gguf_writer import every_type, gguf_name, write_gguf
from oracle import short_name
from random_models import save_random_model
from roundings import FP8, FP8_LARGEST
from tiny_models import changed

PLAIN_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# The tile, where None is the whole matrix, and the type of the scales.
FP8_TYPES = {
    "block, BF16 scales": ((128, 128), torch.bfloat16),
    "per channel": ((1, None), torch.bfloat16),
    "block, F16 scales": ((128, 128), torch.float16),
    "per tensor": ((None, None), torch.float32),
    "block, F32 scales": ((128, 128), torch.float32),
}
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
COMPRESSED_TENSORS = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        strategy: {"weights": {"type": "float", "num_bits": 8, "strategy": strategy, "block_structure": block}}
        for strategy, block in {"tensor": None, "channel": None, "block": [128, 128]}.items()
    },
}
# In rows that are whole blocks of every GGUF type, and with nothing that GGUF's metadata cannot say.
GGUF_SHAPE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
GGUF_SHAPES = {
    "qwen3": {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128},
    "qwen3_moe": {"num_hidden_layers": 2, "mlp_only_layers": [], "norm_topk_prob": True, "moe_intermediate_size": 256},
    "qwen3_5": {"head_dim": 48, "linear_value_head_dim": 32},
    "qwen3_5_moe": {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 96, "linear_value_head_dim": 64},
    "gemma3": {"query_pre_attn_scalar": 64},
}


def is_projection(name):
    """Whether FP8 checkpoints quantize this tensor."""
    return bool(re.fullmatch(r"layers\..*(_proj|in_proj_qkv|in_proj_z)(\.weight)?", short_name(name)))


def types_by_matmul(names, types):
    """Goes round the types. Matrices that share an input get the same, as they do in real checkpoints."""
    turns, chosen = itertools.cycle(types), {}
    matmuls = {name: re.sub(r"(?<=\.)(experts\.\d+|[qkv]_|gate_|up_|in_proj_\w+)", "", name) for name in names}
    for matmul in sorted(set(matmuls.values())):
        chosen[matmul] = next(turns)
    assert set(chosen.values()) == set(types)
    return {name: chosen[matmul] for name, matmul in matmuls.items()}


def saved_in_float32(recipe, folder):
    save_random_model(replace(recipe, stored_as="float32", shard_size="50GB"), folder)
    return load_file(folder / "model.safetensors")


def as_safetensors(recipe, folder):
    tensors = saved_in_float32(recipe, folder)
    types = types_by_matmul(tensors, PLAIN_TYPES) | types_by_matmul(filter(is_projection, tensors), PLAIN_TYPES)
    save_file(
        {name: tensor.to(PLAIN_TYPES[types[name]]) for name, tensor in tensors.items()}, folder / "model.safetensors"
    )
    return Checkpoint(folder, folder)


def spread(scales, tile, shape):
    """A scale for each value of a matrix, or of a stack of them. The last tiles may be cut short."""
    return scales.repeat_interleave(tile[0], -2).repeat_interleave(tile[1], -1)[..., : shape[-2], : shape[-1]]


def quantize(matrix, kind, generator):
    """Returns FP8 values, their scales as a checkpoint stores them, and the exact products."""
    tile, scale_type = FP8_TYPES[kind]
    tile = [length or whole for length, whole in zip(tile, matrix.shape[-2:], strict=True)]
    largest = torch.nn.functional.max_pool2d(matrix.abs()[None], tile, ceil_mode=True)[0]
    # Random headroom sets neighbouring scales well apart.
    scales = (largest / FP8_LARGEST * (1.1 + 3 * torch.rand(largest.shape, generator=generator))).to(scale_type)
    each = spread(scales.double(), tile, matrix.shape)
    values = (matrix / each).to(FP8)
    return values, scales.flatten() if kind == "per tensor" else scales, values.double() * each


def as_fp8(recipe, folder):
    tensors = {name: tensor.bfloat16() for name, tensor in saved_in_float32(recipe, folder).items()}
    weights = {short_name(name): tensor for name, tensor in tensors.items()}
    types = types_by_matmul(filter(is_projection, tensors), FP8_TYPES)
    generator = torch.Generator().manual_seed(0)
    for name, kind in types.items():
        scale_name = name + ("_scale_inv" if "block" in kind else "_scale")
        tensors[name], tensors[scale_name], weights[short_name(name)] = quantize(tensors[name].float(), kind, generator)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = COMPRESSED_TENSORS
    (folder / "config.json").write_text(json.dumps(config))
    return Checkpoint(folder, folder, weights, is_projection, "dynamic FP8")


def gguf_checkpoint(path, folder, weights, overrides=None):
    reader = gguf.GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    types = {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}
    return Checkpoint(path, folder, weights, lambda name: types[gguf_name(name, architecture)], "llama.cpp", overrides)


def as_gguf(recipe, folder):
    family = recipe.config["model_type"]
    shape = GGUF_SHAPE | {"num_key_value_heads": 2} | GGUF_SHAPES.get(family, {})
    # Gates and ups are saved apart, since their types differ.
    recipe = changed(replace(recipe, fused_experts=False), **shape)
    saved_in_float32(recipe, folder)
    path = folder / "model.gguf"
    weights = {short_name(name): tensor for name, tensor in write_gguf(folder, path, every_type()).items()}
    checkpoint = gguf_checkpoint(path, folder, weights)
    matrices = [name for name in weights if is_projection(name) or re.search("embed_tokens|lm_head|in_proj", name)]
    assert set(map(checkpoint.type_of, matrices)) == set(TYPES)
    return checkpoint


# For each kind of file, its writer and its types.
FORMATS = {
    "safetensors": (as_safetensors, list(PLAIN_TYPES)),
    "FP8": (as_fp8, list(FP8_TYPES)),
    "GGUF": (as_gguf, TYPES),
}
