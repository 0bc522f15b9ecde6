"""A downloaded model, through the official client, against transformers."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from completions import SMALL_CACHE
from program import DEVICES, REAL_MODEL, serve

openai = pytest.importorskip("openai")

MAX_TOKENS = 48
CHATS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [
        {"role": "system", "content": "You are a patient teacher."},
        {"role": "user", "content": "Écris « bonjour » en japonais : こんにちは 🙂"},
        {"role": "assistant", "content": "こんにちは"},
        {"role": "user", "content": "Now write a Python function that adds up 12,345 and 678, and explain it."},
    ],
]


@pytest.fixture(scope="module")
def expected(real_model):
    tokenizer = AutoTokenizer.from_pretrained(real_model)
    model = AutoModelForCausalLM.from_pretrained(real_model, dtype="float32")

    def answer(messages):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        prompt_length = prompt["input_ids"].shape[1]
        ids = model.generate(**prompt, do_sample=False, max_new_tokens=MAX_TOKENS)[0, prompt_length:]
        finish_reason = "stop" if ids[-1] == tokenizer.eos_token_id else "length"
        return tokenizer.decode(ids, skip_special_tokens=True), finish_reason, prompt_length, len(ids)

    return [answer(messages) for messages in CHATS]


@pytest.mark.hub
@pytest.mark.parametrize("device", DEVICES)
def test_greedy_float32_chat_equals_transformers(expected, device):
    with serve(REAL_MODEL, "--device", device, "--dtype", "float32", *SMALL_CACHE) as address:
        client = openai.OpenAI(base_url=f"{address}/v1", api_key="unused", max_retries=0)
        for messages, (text, finish_reason, prompt_tokens, completion_tokens) in zip(CHATS, expected, strict=True):
            request = {"model": REAL_MODEL, "messages": messages, "temperature": 0, "max_tokens": MAX_TOKENS}
            reply = client.chat.completions.create(**request)
            assert reply.choices[0].message.content == text
            assert reply.choices[0].finish_reason == finish_reason
            assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt_tokens, completion_tokens)
            chunks = client.chat.completions.create(**request, stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
