"""Small models of each family. No size is a multiple of a tile, and each model is stored in a different way."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    config: dict
    stored_as: str
    shard_size: str = "50GB"


def qwen3_5_config(tied, **text):
    """A multimodal checkpoint, as released, with the smallest of vision towers."""
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "num_position_embeddings": 4}
    return {
        "model_type": "qwen3_5",
        "tie_word_embeddings": tied,
        "text_config": text | {"tie_word_embeddings": tied},
        "vision_config": vision | {"patch_size": 2, "out_hidden_size": text["hidden_size"]},
    }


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
}
