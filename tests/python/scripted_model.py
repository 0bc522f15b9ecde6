"""A model that recites. Each token of a script makes the next one certain, and a bias on its first token starts it."""

import json
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from completions import SMALL_CACHE
from program import serve

# As in Qwen3, the model opens its own thought. As in Qwen3.5, the prompt does.
TEMPLATE = """{% for tool in tools or [] %}[tool]{{ tool | tojson }}{% endfor %}
{% for m in messages %}[{{ m.role }}]
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>CALL</tool_call>{% endfor %}
{% endfor %}
{% if add_generation_prompt %}[assistant]
{{- '<think></think>' if enable_thinking is false else 'OPENING' }}{% endif %}"""
TEMPLATES = {
    "json": TEMPLATE.replace("OPENING", "").replace("CALL", "{{ call.function | tojson }}"),
    "xml": TEMPLATE.replace("OPENING", "<think>\\n").replace(
        "CALL",
        "<function={{ call.function.name }}>{% for key, value in call.function.arguments | items %}"
        "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function>",
    ),
}

SEARCH = {
    "name": "search",
    "description": "Finds pages.",
    "parameters": {"type": "object", "properties": {"q": {"type": "string"}, "n": {"type": "integer"}}},
}
SWITCH = {
    "name": "switch",
    "parameters": {
        "type": "object",
        "properties": {"on": {"type": "boolean"}},
        "required": ["on"],
        "additionalProperties": False,
    },
}
CALLS = [("search", {"q": '东京 "塔"', "n": 3}), ("search", {"q": "90210"})]


def written_call(call_format, name, arguments):
    if call_format == "json":
        inside = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    else:
        parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
        inside = f"<function={name}>\n{parameters}</function>"
    return f"<tool_call>\n{inside}\n</tool_call>"


def scripts_for(call_format):
    """A list gives a script's tokens. A string is cut into tokens with no regard for tags or characters."""
    opening = "<think>\n" if call_format == "json" else ""
    first, second = (written_call(call_format, *call) for call in CALLS)
    return {
        "halt": [b"go ", b"HA", b"LT", b" on"],
        "emoji": [b"a\xf0\x9f", b"\x99\x82b"],
        "plain": "Just an answer.",
        "answer": f"{opening}plan\n</think>\n\nHi",
        "calls": f"{opening}plan\n</think>\n\nLet me see.\n\n{first}\n{second}",
        "call": first,
        "call in thought": f"{opening}plan\n{first}\n</think>",
        "mention": f"{opening}I could write <tool_call> here.</think>Hello",
    }


def cut(data, taken):
    """The shortest pieces of `data`, of two bytes or more, that differ from each other and from those `taken`."""
    if not data:
        return []
    for size in range(2, len(data) + 1):
        if data[:size] not in taken and (rest := cut(data[size:], taken | {data[:size]})) is not None:
            return [data[:size], *rest]
    return None


def spelling(piece):
    """As a byte-level vocabulary spells bytes."""
    shifted = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    return "".join(chr(256 + shifted.index(byte) if byte in shifted else byte) for byte in piece)


def save_scripted_model(folder, call_format, always=None):
    """Returns each script's token ids. With no merges, prompts are single bytes and never hold one of them.

    A script given as `always` needs no bias: it follows every prompt.
    """
    vocabulary = [b"</s>", *(bytes([byte]) for byte in range(256))]
    first_piece = len(vocabulary)
    chains = {}
    for name, script in ({"always": always} if always else scripts_for(call_format)).items():
        pieces = script if isinstance(script, list) else cut(script.encode(), set(vocabulary))
        chains[name] = list(range(len(vocabulary), len(vocabulary) + len(pieces)))
        vocabulary += pieces
    tokenizer = Tokenizer(models.BPE({spelling(piece): token for token, piece in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "</s>", "chat_template": TEMPLATES[call_format]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    # The layer adds nothing, so the logits depend on the last token alone.
    width, inner = len(vocabulary) - first_piece, 16
    embedding = np.eye(len(vocabulary), width, -first_piece)
    head = np.zeros_like(embedding)
    for chain in chains.values():
        for token, following in zip(chain, [*chain[1:], 0], strict=True):
            head[following] += 50 * embedding[token]
    if always:
        end = chains["always"][-1]
        embedding[:first_piece] = -embedding[end]
        head[first_piece] -= 50 * embedding[end]
    layer = {f"self_attn.{name}_proj": np.zeros((inner, width)) for name in "qkv"}
    layer |= {f"mlp.{name}_proj": np.zeros((inner, width)) for name in ("gate", "up")}
    layer |= {name: np.zeros((width, inner)) for name in ("self_attn.o_proj", "mlp.down_proj")}
    layer |= {name: np.ones(width) for name in ("input_layernorm", "post_attention_layernorm")}
    weights = {"model.embed_tokens": embedding, "model.norm": np.ones(width), "lm_head": head}
    weights |= {f"model.layers.0.{name}": value for name, value in layer.items()}
    save_file({f"{name}.weight": value.astype("f") for name, value in weights.items()}, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "vocab_size": len(vocabulary),
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "head_dim": inner,
        "max_position_embeddings": 2048,
        "eos_token_id": 0,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return chains


@dataclass
class ScriptedServer:
    address: str
    call_format: str
    chains: dict

    def says(self, script):
        """The fields of a request that start a script."""
        return {"logit_bias": {str(self.chains[script][0]): 100}, "seed": 1}


@contextmanager
def serve_scripts(folder, call_format, *flags):
    chains = save_scripted_model(folder, call_format)
    with serve(folder, "--served-model-name", "tiny", *SMALL_CACHE, *flags) as address:
        yield ScriptedServer(address, call_format, chains)
