"""Small models with tokenizers, whose rows are whole blocks of every type and whose shapes llama.cpp accepts."""

import atexit
import functools
import json
import random
import shutil
from pathlib import Path
from tempfile import mkdtemp

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers.pre_tokenizers import Metaspace

from completions import SMALL_CACHE, complete
from program import serve
from random_models import save_random_model
from text_model import with_tokenizer
from tiny_models import COMMON, Recipe

SIZES = COMMON | {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "rms_norm_eps": 1e-4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e4},
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
DELTA = {
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
    },
}
SCALING = {"rope_theta": 5e3, "factor": 4.0, "original_max_position_embeddings": 256}
CONFIGS = {
    "llama": {
        "model_type": "llama",
        "attention_bias": True,
        "rope_parameters": SCALING | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", "head_dim": 128, "rope_parameters": SCALING | {"rope_type": "yarn"}},
    "qwen3moe": {"model_type": "qwen3_moe", "norm_topk_prob": True} | EXPERTS,
    "qwen35": {"model_type": "qwen3_5_text", "tie_word_embeddings": True} | DELTA,
    "qwen35moe": {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 256} | DELTA | EXPERTS,
    "gemma3": {
        "model_type": "gemma3_text",
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 37,
        "query_pre_attn_scalar": 64,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 2e3},
            "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
        },
    },
}
GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.role }}\n{{ m.content }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


def random_text(length, seed=0, letters="etaoinshrdlu   é東🙂"):
    return "".join(random.Random(seed).choices(letters, k=length))


def with_sentencepiece(folder):
    """Adds a tokenizer in the manner of Gemma's."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = Metaspace()
    learner.train_from_iterator([random_text(30000)], trainers.BpeTrainer(vocab_size=730, show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"]
    tokens = [*special, "\n", "\n\n", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    # As in SentencePiece, every cut of a token is a merge.
    cuts = [(token[:cut], token[cut:]) for token in learned["vocab"] for cut in range(1, len(token))]
    merges = [halves for halves in cuts if all(half in learned["vocab"] for half in halves)]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges, byte_fallback=True))
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ("\n", "\n\n", "</s>")])
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 2)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk")}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": GEMMA_TEMPLATE}))
    return folder


@functools.cache
def saved_model(architecture):
    """The folder that transformers saved. It lasts until the tests end."""
    root = Path(mkdtemp(prefix="isobit-"))
    atexit.register(shutil.rmtree, root)
    folder = save_random_model(Recipe(SIZES | CONFIGS[architecture], "float32"), root / "saved")
    return with_sentencepiece(folder) if architecture == "gemma3" else with_tokenizer(folder, root / "with-text")


def prompt_logprobs(address, ids, alternatives=0):
    """For each token but the first, a dict from it and from the likeliest tokens to their logprobs."""
    [choice] = complete(address, [ids], 1, prompt_logprobs=alternatives)
    return [{int(key): item["logprob"] for key, item in entry.items()} for entry in choice["prompt_logprobs"][1:]]


def score(address, ids):
    return torch.tensor([entry[token] for entry, token in zip(prompt_logprobs(address, ids), ids[1:], strict=True)])


def serve_small(model, *flags, device="cpu", dtype="float32"):
    return serve(model, "--device", device, "--dtype", dtype, "--max-model-len", 1024, *SMALL_CACHE, *flags)
