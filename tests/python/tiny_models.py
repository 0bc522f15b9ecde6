"""Small models of each family. No size is a multiple of a tile, and each model is stored in a different way."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Recipe:
    config: dict
    stored_as: str
    shard_size: str = "50GB"
    fused_experts: bool = False


def qwen3_5_config(tied, model_type="qwen3_5", **text):
    """A multimodal checkpoint, as released, with the smallest of vision towers."""
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "num_position_embeddings": 4}
    return {
        "model_type": model_type,
        "tie_word_embeddings": tied,
        "text_config": text | {"tie_word_embeddings": tied},
        "vision_config": vision | {"patch_size": 2, "out_hidden_size": text["hidden_size"]},
    }


def gemma3_config(**text):
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    return {
        "model_type": "gemma3",
        "mm_tokens_per_image": 4,
        "text_config": text,
        "vision_config": vision | {"image_size": 4, "patch_size": 2, "vision_use_head": False},
    }


def changed(recipe, **keys):
    """The recipe with other keys in its text model."""
    config = recipe.config
    nested = {"text_config": config["text_config"] | keys} if "text_config" in config else keys
    return replace(recipe, config=config | nested)


VOCAB_SIZE = 1003
COMMON = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 1024, "bos_token_id": 1, "eos_token_id": 2}

TINY_MODELS = {
    "llama": Recipe(
        COMMON
        | {
            "model_type": "llama",
            "num_hidden_layers": 2,
            "hidden_size": 90,
            "intermediate_size": 173,
            "num_attention_heads": 5,
            "num_key_value_heads": 5,
            "head_dim": 24,
            "attention_bias": True,
            "rms_norm_eps": 1e-3,
            "tie_word_embeddings": False,
            # Some frequencies are kept, some are scaled and some are blended.
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 5000.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 128,
            },
        },
        stored_as="float16",
    ),
    "qwen2": Recipe(
        COMMON
        | {
            "model_type": "qwen2",
            "num_hidden_layers": 2,
            "hidden_size": 140,
            "intermediate_size": 203,
            "num_attention_heads": 7,
            "num_key_value_heads": 1,
            "tie_word_embeddings": True,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        },
        stored_as="float32",
        shard_size="500KB",
    ),
    "qwen3": Recipe(
        COMMON
        | {
            "model_type": "qwen3",
            "num_hidden_layers": 2,
            "hidden_size": 136,
            "intermediate_size": 200,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 128,
            "tie_word_embeddings": True,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        },
        stored_as="bfloat16",
    ),
    "qwen3_yarn": Recipe(
        COMMON
        | {
            "model_type": "qwen3",
            "num_hidden_layers": 2,
            "hidden_size": 75,
            "intermediate_size": 131,
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
            "head_dim": 40,
            "tie_word_embeddings": False,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 4.0,
                "original_max_position_embeddings": 256,
            },
        },
        stored_as="bfloat16",
        shard_size="200KB",
    ),
    "qwen3_5": Recipe(
        qwen3_5_config(
            tied=True,
            **COMMON,
            num_hidden_layers=4,
            layer_types=["linear_attention", "linear_attention", "full_attention", "linear_attention"],
            hidden_size=88,
            intermediate_size=150,
            num_attention_heads=6,
            num_key_value_heads=2,
            head_dim=48,
            linear_num_key_heads=2,
            linear_num_value_heads=6,
            linear_key_head_dim=24,
            linear_value_head_dim=20,
            rope_parameters={
                "rope_type": "default",
                "rope_theta": 1e4,
                "partial_rotary_factor": 0.25,
                "mrope_interleaved": True,
                "mrope_section": [2, 2, 2],
            },
        ),
        stored_as="bfloat16",
        shard_size="400KB",
    ),
    "qwen3_moe": Recipe(
        COMMON
        | {
            "model_type": "qwen3_moe",
            "num_hidden_layers": 3,
            "mlp_only_layers": [1],
            "hidden_size": 132,
            "intermediate_size": 70,
            "moe_intermediate_size": 50,
            "num_experts": 7,
            "num_experts_per_tok": 3,
            "norm_topk_prob": False,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "head_dim": 32,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0},
        },
        stored_as="bfloat16",
    ),
    "qwen3_5_moe": Recipe(
        qwen3_5_config(
            tied=False,
            model_type="qwen3_5_moe",
            **COMMON,
            num_hidden_layers=2,
            layer_types=["linear_attention", "full_attention"],
            hidden_size=130,
            moe_intermediate_size=136,
            shared_expert_intermediate_size=45,
            num_experts=5,
            num_experts_per_tok=2,
            num_attention_heads=2,
            num_key_value_heads=1,
            head_dim=64,
            linear_num_key_heads=2,
            linear_num_value_heads=4,
            linear_key_head_dim=16,
            linear_value_head_dim=32,
            rope_parameters={
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 4.0,
                "original_max_position_embeddings": 256,
                "partial_rotary_factor": 0.25,
                "mrope_interleaved": True,
                "mrope_section": [3, 3, 2],
            },
        ),
        stored_as="bfloat16",
        fused_experts=True,
    ),
    "gemma3": Recipe(
        gemma3_config(
            **COMMON,
            num_hidden_layers=3,
            layer_types=["sliding_attention", "full_attention", "sliding_attention"],
            sliding_window=70,
            hidden_size=100,
            intermediate_size=141,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=32,
            query_pre_attn_scalar=45,
            rope_parameters={
                "sliding_attention": {"rope_type": "default", "rope_theta": 2e3},
                "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
            },
        ),
        stored_as="bfloat16",
    ),
}
