"""Has transformers save a model with random weights.

Its own initialization gives norms of one and nearly uniform attention and logits, under which most faults are
invisible. These weights make every part of the model matter.
"""

import copy
import math

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

# As in Qwen3.5's checkpoints.
KEPT_IN_FLOAT32 = ("A_log", "linear_attn.norm.weight")


def model_class(config):
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def random_tensor(name, shape, config, generator):
    def normal(deviation, mean=0.0):
        return torch.empty(shape, device=generator.device).normal_(mean, deviation, generator=generator)

    if name.endswith("A_log"):  # the heads remember from one token to hundreds
        order = torch.randperm(shape[0], device=generator.device, generator=generator)
        return math.log(0.002) + order / (shape[0] - 1) * math.log(2000) + normal(0.1)
    if name.endswith("bias"):
        return normal(0.3)
    if "norm" in name:
        stores_offset = config.model_type.startswith(("qwen3_5", "gemma3")) and "linear_attn" not in name
        scale = 1.5 if "q_norm" in name else 1.0  # sharpens attention
        if config.model_type.startswith("gemma3") and ".post_" in name:
            return normal(1.5, 5)  # or the scaled embedding would drown the blocks, and each token predict itself
        return normal(0.25, scale - stores_offset)
    # Unit gain keeps activations near one. The logits get a deviation of 2.5, and queries are sharpened as above.
    gain = 2.5 if "embed_tokens" in name or "lm_head" in name else 1.5 if "q_proj" in name else 1.0
    return normal(gain / math.sqrt(shape[-1]))


def save_random_model(recipe, folder, device="cpu"):
    config = AutoConfig.for_model(**copy.deepcopy(recipe.config))
    stored_as = getattr(torch, recipe.stored_as)
    with torch.device("meta"):
        model = model_class(config).from_config(config, dtype=stored_as)
    generator = torch.Generator(device).manual_seed(0)
    weights = {
        name: random_tensor(name, parameter.shape, config, generator).to(
            torch.float32 if name.endswith(KEPT_IN_FLOAT32) else stored_as
        )
        for name, parameter in model.named_parameters()
    }
    model.load_state_dict(weights, assign=True, strict=False)
    model.tie_weights()
    model.save_pretrained(folder, max_shard_size=recipe.shard_size, save_original_format=not recipe.fused_experts)
    return folder
