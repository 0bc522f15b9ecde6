"""Writes checkpoints of any size at the speed of the disk: their matrices are stretches of small random pools."""

import json
import math
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoConfig

from error_table import Checkpoint
from gguf_writer import RandomGguf
from oracle import short_name
from real_shapes import fp8_listing, shapes_of
from roundings import FP8
from stored_formats import gguf_checkpoint, is_projection, spread

VALUE_BYTES = {"F8_E4M3": 1, "BF16": 2, "F32": 4}
SHARDS = 16  # a file takes one writer at a time


def safetensors_header(tensors):
    """Returns the start of a file of {name: (dtype, shape)}, and the size of the rest."""
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        begin, end = end, end + math.prod(shape) * VALUE_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text, end


def write_shards(folder, tensors, write_data, shards):
    """write_data(file, names, size) writes the data of one shard."""
    files = [f"model-{shard + 1:05}-of-{shards:05}.safetensors" for shard in range(shards)]
    # Dealing out by size evens the shards, and often parts a matrix from its scales.
    by_size = sorted(tensors, key=lambda name: -math.prod(tensors[name][1]))
    names = {file: by_size[shard::shards] for shard, file in enumerate(files)}

    def write(file_name):
        header, size = safetensors_header({name: tensors[name] for name in names[file_name]})
        with (folder / file_name).open("wb") as file:
            file.write(header)
            write_data(file, names[file_name], size)

    with ThreadPoolExecutor(shards) as threads:
        list(threads.map(write, files))
    weight_map = {name: file for file in files for name in names[file]}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


class MadeOnDemand:
    """Weights by short name, which are too large to hold all at once."""

    def __init__(self, names, make):
        self.names, self.make = {short_name(name): name for name in names}, make

    def __contains__(self, name):
        return name in self.names

    def __getitem__(self, name):
        return self.make(self.names[name])


class RandomFp8:
    POOL_VALUES = 4_000_037  # a prime, so that no two rows are alike
    FP8_RMS = 64

    def __init__(self, config, folder):
        self.listing = fp8_listing(config)
        self.generator = torch.Generator().manual_seed(0)
        self.pools = {}
        self.sources = {name: self.pool_for(name, dtype, shape) for name, (dtype, shape) in self.listing.items()}
        raw = {key: memoryview(pool.view(torch.uint8).view(len(pool), -1).numpy()) for key, pool in self.pools.items()}

        def write_data(file, names, _size):
            for name in names:
                file.writelines(self.stretches(name, raw[self.sources[name]]))

        write_shards(folder, self.listing, write_data, SHARDS)

    def pool_for(self, name, dtype, shape):
        """Returns the key of the pool, which is (dtype, mean, deviation). Matrices have unit gain."""
        if dtype == "F8_E4M3":
            key = FP8, 0, self.FP8_RMS
        elif name.endswith("_scale_inv"):
            usual = self.listing[name.removesuffix("_scale_inv")][1][1] ** -0.5 / self.FP8_RMS
            key = torch.bfloat16, usual, usual / 5
        elif len(shape) == 1:
            key = torch.bfloat16, 1, 0.25
        else:
            key = torch.bfloat16, 0, 1 if "embed_tokens" in name else 2.5 / math.sqrt(shape[1])
        if key not in self.pools:
            self.pools[key] = torch.empty(self.POOL_VALUES).normal_(*key[1:], generator=self.generator).to(key[0])
        return key

    def stretches(self, name, pool):
        first, left = zlib.crc32(name.encode()) % len(pool), math.prod(self.listing[name][1])
        while left:
            stretch = pool[first : first + left]
            first, left = 0, left - len(stretch)
            yield stretch

    def tensor(self, name, device):
        """The exact values, which for FP8 with BF16 scales fit in float32."""
        key, shape = self.sources[name], self.listing[name][1]
        if (key, device) not in self.pools:
            self.pools[key, device] = self.pools[key].float().to(device)
        values = torch.cat(list(self.stretches(name, self.pools[key, device]))).view(shape)
        if not is_projection(name):
            return values
        return values * spread(self.tensor(f"{name}_scale_inv", device), (128, 128), shape)


def write_fp8(config, folder, device):
    """Returns a Checkpoint whose `weights` are made on `device`."""
    (folder / "config.json").write_text(json.dumps(config))
    model = RandomFp8(config, folder)
    weights = MadeOnDemand(model.listing, lambda name: model.tensor(name, device))
    return Checkpoint(folder, folder, weights, is_projection, "dynamic FP8")


def write_q5_k_m(config, folder, device):
    defaults = {"vocab_size": AutoConfig.for_model(**config).vocab_size}  # Gemma's released config leaves it out
    (folder / "config.json").write_text(json.dumps(defaults | config))
    shapes, path = shapes_of(config), folder / "model-Q5_K_M.gguf"
    model = RandomGguf(AutoConfig.from_pretrained(folder).to_dict(), shapes, path, "Q5_K_M")
    return gguf_checkpoint(path, folder, MadeOnDemand(shapes, lambda name: model.tensor(name, device)))
