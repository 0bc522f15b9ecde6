"""Turns a model that transformers saved into GGUF, by the conventions of llama.cpp's converter."""

import json
import math
import re

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

from gguf_blocks import TYPES, block_values, decode, encode, random_blocks
from gguf_metadata import architecture_of, full_rope, model_metadata, rope_divisors, text_config, tokenizer_metadata

NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{
        f"mlp.{owner}{part}_proj": f"ffn_{part}{suffix}"
        for owner, suffix in {"": "", "experts.": "_exps", "shared_expert.": "_shexp"}.items()
        for part in ("gate", "up", "down", "gate_up")
    },
}
OFFSET_NORMS = ("gemma3", "qwen35", "qwen35moe")
TEXT_TENSOR = re.compile(r"(?:model\.|language_model\.)*(?:layers\.(\d+)\.)?(.+?)(\.weight|\.bias)?")


def gguf_name(name, architecture):
    """None for a tensor outside the text model. A layer's experts share their names."""
    layer, module, suffix = TEXT_TENSOR.fullmatch(name).groups()
    short = NAMES.get(re.sub(r"experts\.\d+", "experts", module))
    if short is None:
        return None
    if short == "post_attention_norm" and architecture not in OFFSET_NORMS:
        short = "ffn_norm"
    return (f"blk.{layer}." if layer else "") + short + (".weight" if short.endswith("_exps") else suffix or "")


def interleave(tensor, axis, groups, width, skipped=0):
    """Takes `width` entries from each of the groups in turn, after the first `skipped`."""
    kept, moved = np.split(np.moveaxis(tensor, axis, 0), [skipped])
    moved = moved.reshape(groups, -1, width, *moved.shape[1:]).swapaxes(0, 1).reshape(moved.shape)
    return np.moveaxis(np.concatenate([kept, moved]), 0, axis)


def rearrange(name, tensor, architecture, text):
    part = name.split(".")[2] if name.startswith("blk.") else name
    if architecture == "llama" and part in ("attn_q", "attn_k"):
        return np.concatenate([interleave(head, 0, 2, 1) for head in np.split(tensor, len(tensor) // text["head_dim"])])
    keys, width = text.get("linear_num_key_heads"), text.get("linear_value_head_dim")
    if part in ("attn_qkv", "ssm_conv1d"):
        return interleave(tensor.squeeze(), 0, keys, width, skipped=2 * keys * text["linear_key_head_dim"])
    if part in ("attn_gate", "ssm_out"):
        return interleave(tensor, int(part == "ssm_out"), keys, width)
    if part in ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        return interleave(tensor, 0, keys, 1)
    return tensor


def layout(tensors, architecture, text, fuse_experts):
    """Maps each GGUF name to a rearrangement of `tensors`."""
    gathered = {}
    for name in sorted(tensors, key=lambda name: [int(number) for number in re.findall(r"\d+", name)]):
        gathered.setdefault(gguf_name(name, architecture), []).append(tensors[name])
    laid_out = {}
    for name, group in gathered.items():
        tensor = np.stack(group) if "_exps" in name and group[0].ndim == 2 else group[0]
        if "gate_up" in name:
            laid_out[name.replace("gate_up", "gate")], laid_out[name.replace("gate_up", "up")] = np.split(tensor, 2, 1)
        else:
            laid_out[name] = rearrange(name, tensor, architecture, text)
    for gate in [name for name in laid_out if fuse_experts and "gate_exps" in name]:
        halves = laid_out.pop(gate), laid_out.pop(gate.replace("gate", "up"))
        laid_out[gate.replace("gate", "gate_up")] = np.concatenate(halves, 1)
    return laid_out


def conversions(name, architecture):
    """The change of values on the way into the file, and its inverse."""
    if name.endswith("ssm_a"):
        return lambda values: -np.exp(values), lambda values: np.log(-values)
    offset = int(architecture in OFFSET_NORMS and name.endswith("norm.weight") and "ssm_norm" not in name)
    return lambda values: values + offset, lambda values: values - offset


def type_of(name, shape, types, layers):
    if len(shape) == 1 or "ffn_gate_inp" in name or "conv1d" in name:
        return "F32"
    if callable(types):
        return types(name, shape)
    if not types.endswith("_K_M"):
        return types
    # As llama-quantize, but for an untied embedding, which it leaves coarse.
    if not name.startswith("blk."):
        return "Q6_K"
    layer = int(name.split(".")[1])
    is_fine = layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    return "Q6_K" if is_fine and ("attn_v" in name or "ffn_down" in name) else types.removesuffix("_M")


def every_type():
    """A `types` that goes round all those that fit."""
    waiting = list(TYPES)

    def choose(_name, shape):
        waiting.append(waiting.pop(next(i for i, kind in enumerate(waiting) if shape[-1] % block_values(kind) == 0)))
        return waiting[-1]

    return choose


def start_file(path, architecture, metadata, **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        if value is not None:
            is_count = type(value) is int and value >= 0
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            )
    return writer


def save_gguf(path, architecture, metadata, tensors, **options):
    """`tensors` maps a name to its type and its bytes, in rows. Metadata that is None is left out."""
    writer = start_file(path, architecture, metadata, **options)
    for name, (kind, data) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert(folder, types="F32", fuse_experts=False):
    """Returns the arguments of save_gguf after the path, and the weights that write_gguf returns."""
    config = json.loads((folder / "config.json").read_text())
    architecture, text = architecture_of(config), text_config(config)
    weights = {
        name: tensor.float() for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()
    }
    # Rearranging the places of the values, and not the values, also gives the way back.
    used = [name for name in weights if gguf_name(name, architecture)]
    values = np.concatenate([weights[name].numpy().ravel() for name in used])
    places, start = {}, 0
    for name in used:
        shape, end = weights[name].shape, start + weights[name].numel()
        places[name] = np.arange(start, end, dtype=np.uint32).reshape(shape)
        weights[name], start = torch.from_numpy(values[start:end]).view(shape), end

    tensors, generator = {}, np.random.default_rng(0)
    for name, place in layout(places, architecture, text, fuse_experts).items():
        kind = type_of(name, place.shape, types, text["num_hidden_layers"])
        forth, back = conversions(name, architecture)
        tensors[name] = kind, encode(np.ascontiguousarray(forth(values[place])), kind, generator)
        values[place] = back(decode(tensors[name][1], kind))
    if full_rope(text)["rope_type"] == "llama3":
        assert architecture == "llama", "only Llama has this scaling in GGUF"
        tensors["rope_freqs.weight"] = "F32", rope_divisors(text)
    metadata = model_metadata(config) | tokenizer_metadata(folder, architecture, text["vocab_size"])
    return (architecture, metadata, tensors), weights


def write_gguf(folder, path, types="F32", metadata=None, fuse_experts=False):
    """Returns every tensor of the folder, under its name there, as the float32 values that the file holds.

    `types` is a type, Q4_K_M, Q5_K_M, or a function from a matrix's GGUF name and shape to a type. The folder's
    tokenizer goes into the file, if it has one. `metadata` replaces keys.
    """
    (architecture, keys, tensors), weights = convert(folder, types, fuse_experts)
    save_gguf(path, architecture, keys | (metadata or {}), tensors)
    return weights


class RandomGguf:
    """A file of any size, written at the speed of the disk: its matrices are stretches of a few pools of blocks.

    `config` is as transformers saves it, and `shapes` maps the text model's names to their shapes. Qwen3.5, Llama and
    experts are not supported, so nothing needs rearranging.
    """

    POOL_BLOCKS = 270_001  # a prime, and more than the rows of an embedding

    def __init__(self, config, shapes, path, types="Q5_K_M", metadata=None):
        self.architecture, text = architecture_of(config), text_config(config)
        assert self.architecture in ("gemma3", "qwen2", "qwen3")
        generator = np.random.default_rng(0)
        self.pools, self.decoded, self.sources = {}, {}, {}
        keys = model_metadata(config) | {"tokenizer.ggml.model": "none"} | (metadata or {})
        writer = start_file(path, self.architecture, keys)
        for name, shape in shapes.items():
            stored_name = gguf_name(name, self.architecture)
            kind = type_of(stored_name, shape, types, text["num_hidden_layers"])
            pool = name if len(shape) == 1 else (kind, shape[1])
            if len(shape) == 1:
                values = generator.normal("norm" in name, 0.25, (shape[0], 1)).astype(np.float32)
                self.pools[pool] = values.view(np.uint8)
            elif pool not in self.pools:
                self.pools[pool] = random_blocks(kind, self.POOL_BLOCKS, shape[1] ** -0.5, generator)
            self.sources[name] = kind, tuple(shape), pool, int(generator.integers(len(self.pools[pool])))
            size = math.prod(shape) // block_values(kind) * self.pools[pool].shape[1]
            writer.add_tensor_info(stored_name, shape, np.dtype(np.float32), size, gguf.GGMLQuantizationType[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        with path.open("ab") as file:
            for name, (_, _, pool, _) in self.sources.items():
                file.write(bytes(-file.tell() % writer.data_alignment))
                file.writelines(self.stretches(name, self.pools[pool]))

    def stretches(self, name, pool):
        kind, shape, _, first = self.sources[name]
        left = math.prod(shape) // block_values(kind)
        while left:
            stretch = pool[first : first + left]
            first, left = 0, left - len(stretch)
            yield stretch

    def tensor(self, name, device="cpu"):
        """The float32 values that the file holds, as transformers would store them."""
        kind, shape, pool, _ = self.sources[name]
        if (pool, device) not in self.decoded:
            _, back = conversions(gguf_name(name, self.architecture), self.architecture)
            self.decoded[pool, device] = torch.from_numpy(back(decode(self.pools[pool], kind))).to(device)
        return torch.cat(list(self.stretches(name, self.decoded[pool, device]))).view(shape)
