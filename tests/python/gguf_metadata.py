"""The metadata that llama.cpp's converter writes for a config and a tokenizer."""

import json
import math

import numpy as np
from gguf import TokenType

ARCHITECTURES = {"qwen3_moe": "qwen3moe", "qwen3_5": "qwen35", "qwen3_5_moe": "qwen35moe"}
PRE_TOKENIZERS = {"llama": "llama-bpe", "qwen35": "qwen35", "qwen35moe": "qwen35"}
COUNTS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "vocab_size": "vocab_size",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}


def architecture_of(config):
    family = config["model_type"].removesuffix("_text")
    return ARCHITECTURES.get(family, family)


def text_config(config):
    """The text model's keys, from a config as transformers saves it."""
    text = config.get("text_config", config)
    implied = {
        "head_dim": text["hidden_size"] // text["num_attention_heads"],
        "num_experts": text.get("num_local_experts"),
    }
    return implied | {key: value for key, value in text.items() if value is not None}


def full_rope(text):
    """Of the layers with full attention. Older configs have only a theta."""
    rope = text.get("rope_parameters") or {"rope_type": "default", "rope_theta": text["rope_theta"]}
    return rope.get("full_attention", rope)


def rope_keys(text):
    rope = full_rope(text)
    keys = {"rope.freq_base": float(rope["rope_theta"])}
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": float(rope["factor"])}
    if rope["rope_type"] == "yarn":
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    return keys


def rope_divisors(text):
    """Llama 3's scaling, which travels as a tensor."""
    rope = full_rope(text)
    frequencies = rope["rope_theta"] ** -(np.arange(0, text["head_dim"], 2) / text["head_dim"])
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    shares = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
    return (1 / shares).astype(np.float32)


def layer_pattern(text):
    """The interval of full attention, or if there is none, whether each layer is of the other kind."""
    others = [kind != "full_attention" for kind in text["layer_types"]]
    interval = [*others, False].index(False) + 1
    return interval if others == [(i + 1) % interval != 0 for i in range(len(others))] else others


def family_keys(architecture, text):
    if architecture == "gemma3":
        keys = {
            "attention.sliding_window": text["sliding_window"],
            "attention.sliding_window_pattern": layer_pattern(text),
            "rope.freq_base_swa": float(text["rope_parameters"]["sliding_attention"]["rope_theta"]),
        }
        # Only test models need this key, which llama.cpp ignores for Gemma.
        implied = 168 if text["hidden_size"] == 5376 else text["head_dim"]
        scalar = text["query_pre_attn_scalar"]
        return keys | ({} if scalar == implied else {"attention.scale": scalar**-0.5})
    if architecture.startswith("qwen35"):
        pattern, rope = layer_pattern(text), full_rope(text)
        return {
            "full_attention_interval" if isinstance(pattern, int) else "attention.recurrent_layers": pattern,
            "ssm.inner_size": text["linear_num_value_heads"] * text["linear_value_head_dim"],
            "rope.dimension_count": int(text["head_dim"] * rope["partial_rotary_factor"]),
            "rope.dimension_sections": [*rope.get("mrope_section", [11, 11, 10]), 0],
        }
    assert architecture != "qwen3moe" or text["norm_topk_prob"], "in GGUF the routing weights are always renormalized"
    return {"rope.dimension_count": text["head_dim"]} if architecture == "llama" else {}


def model_metadata(config):
    architecture, text = architecture_of(config), text_config(config)
    keys = {key: text[name] for key, name in COUNTS.items() if text.get(name)}
    keys |= (
        {"attention.layer_norm_rms_epsilon": text["rms_norm_eps"]} | rope_keys(text) | family_keys(architecture, text)
    )
    return {f"{architecture}.{key}": value for key, value in keys.items()}


def tokenizer_metadata(folder, architecture, vocab_size):
    if not (folder / "tokenizer.json").exists():
        return {"tokenizer.ggml.model": "none"}
    file = json.loads((folder / "tokenizer.json").read_bytes())
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    model, added = file["model"], {token["id"]: token for token in file["added_tokens"]}
    ids = model["vocab"] | {token["content"]: index for index, token in added.items()}
    spellings = {index: token for token, index in ids.items()}

    def describe(index):
        token = spellings.get(index)
        if index in added:
            special = added[index]["special"]
            return (token, TokenType.CONTROL) if special else (token.replace("▁", " "), TokenType.USER_DEFINED)
        if token is None:
            return f"[PAD{index}]", TokenType.UNUSED
        return token, TokenType.BYTE if model.get("byte_fallback") and token.startswith("<0x") else TokenType.NORMAL

    tokens, types = zip(*map(describe, range(vocab_size)), strict=True)
    keys = {"tokens": list(tokens), "token_type": list(map(int, types))}
    if model.get("byte_fallback"):  # SentencePiece's ids are in the order of its scores
        scores = [-1000.0 if index in added else -float(index) for index in range(vocab_size)]
        keys |= {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": architecture != "gemma3"}
    else:
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
        keys |= {"model": "gpt2", "pre": PRE_TOKENIZERS.get(architecture, "qwen2"), "merges": merges}
    for name, key in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
        if settings.get(f"{name}_token") in ids:
            keys[f"{key}_token_id"] = ids[settings[f"{name}_token"]]
    keys["add_bos_token"] = "SpecialToken" in json.dumps(file["post_processor"])
    template = folder / "chat_template.jinja"
    source = template.read_text() if template.exists() else settings.get("chat_template")
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": source}
