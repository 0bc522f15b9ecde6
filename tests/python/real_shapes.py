"""Released models' configs, less the keys that transformers fills in, and the tensors that their files hold."""

import json
import math
import re

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from oracle import matrices_of
from program import SHARED
from stored_formats import BLOCK_FP8, is_projection

MODELS = SHARED / "models"
QWEN3_5_4B = {
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "eos_token_id": 248044,
    "num_hidden_layers": 32,
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
QWEN3 = {"vocab_size": 151936, "eos_token_id": 151645, "head_dim": 128, "quantization_config": BLOCK_FP8}
QWEN3_32B_FP8 = QWEN3 | {
    "model_type": "qwen3",
    "max_position_embeddings": 40960,
    "num_hidden_layers": 64,
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
}
QWEN3_30B_FP8 = QWEN3 | {
    "model_type": "qwen3_moe",
    "max_position_embeddings": 262144,
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "rope_theta": 1e7,
}
GEMMA3_27B = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 62,
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "query_pre_attn_scalar": 168,
    "sliding_window": 1024,
    "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
}


def shapes_of(config):
    """The text model's tensors, with separate experts."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(config))))
        return {
            name: list(part.shape)
            for whole, parameter in model.named_parameters()
            for name, part in matrices_of(whole, parameter, stored=())
        }


def fp8_listing(config):
    """{name: (dtype, shape)}, as Qwen stores its FP8 checkpoints."""
    tensors = {}
    for name, shape in shapes_of(config).items():
        tensors[name] = "F8_E4M3" if is_projection(name) else "BF16", shape
        if is_projection(name):
            tensors[f"{name}_scale_inv"] = "BF16", [math.ceil(length / 128) for length in shape]
    return tensors


def released_listing(model):
    """Expands a tensors.tsv in ../shared to {name: (dtype, shape)}."""
    config = json.loads((MODELS / model / "config.json").read_text())
    layers = range(config.get("text_config", config)["num_hidden_layers"])
    groups = {"lin": [i for i in layers if i % 4 != 3], "full": [i for i in layers if i % 4 == 3]}

    def expand(pattern):
        group = re.search(r"\{(\w+)(?:\.\.(\d+))?\}", pattern)
        if not group:
            return [pattern]
        indices = groups.get(group[1]) or range(int(group[1]), int(group[2]) + 1)
        return [name for index in indices for name in expand(pattern.replace(group[0], str(index), 1))]

    text = (MODELS / model / "tensors.tsv").read_text()
    tensors = {}
    for pattern, shape, dtype in re.findall(r"^([^#\t]+)\t\d+\t(.+)\t(\w+)$", text, re.MULTILINE):
        tensors |= dict.fromkeys(expand(pattern), (dtype, json.loads(shape)))
    assert f"# {len(tensors)} tensors" in text
    return tensors
