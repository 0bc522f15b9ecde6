"""A tiny model with a byte-level tokenizer. Its random output is full of broken characters and control codes."""

import json
import random
import shutil

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ opening | default('') }}{% endif %}"
)
# Far more than a test waits for, so that only an abort ends a request.
LONG_CONTEXT = ["--hf-overrides", '{"max_position_embeddings": 200000}', "--max-total-tokens", 200000]


def with_tokenizer(model, folder):
    """Copies `model` into `folder`, and adds a tokenizer that leaves its last ids spare."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    trainer = trainers.BpeTrainer(
        vocab_size=1000,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(["".join(random.Random(0).choices("etaoinshrdlu   é東🙂", k=30000))], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def tokenizer_of(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))
