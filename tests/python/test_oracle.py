"""The accuracy tests are only as good as their oracle, their peer and their models."""

import pytest
import torch
from transformers import AutoConfig

from completions import random_prompts
from oracle import NarrowResultError, Transformers, TrapNarrowResults
from random_models import model_class
from tiny_models import TINY_MODELS, VOCAB_SIZE

[IDS] = random_prompts([150], VOCAB_SIZE)


def load_as_usual(folder, dtype):
    return model_class(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=dtype, experts_implementation="eager"
    )


@pytest.mark.parametrize("name", TINY_MODELS)
def test_the_trap_catches_an_ordinary_float64_model(tiny_model, name):
    model = load_as_usual(tiny_model(name), "float64")
    with pytest.raises(NarrowResultError, match="float32"), TrapNarrowResults():
        model(torch.tensor([IDS]))


@pytest.mark.parametrize("name", TINY_MODELS)
def test_the_oracle_is_the_same_model(tiny_model, name):
    oracle = Transformers(tiny_model(name), "float64")
    assert {tensor.dtype for tensor in oracle.model.buffers()} == {torch.float64}
    usual = load_as_usual(tiny_model(name), "float64")(torch.tensor([IDS])).logits[0].log_softmax(-1)
    assert 0 < (oracle.distributions(IDS) - usual).abs().max() < 1e-3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", TINY_MODELS)
def test_the_peer_has_the_bits_of_from_pretrained(tiny_model, name, dtype):
    usual = load_as_usual(tiny_model(name), dtype).requires_grad_(False)(torch.tensor([IDS])).logits[0]
    assert torch.equal(Transformers(tiny_model(name), dtype).distributions(IDS), usual.float().log_softmax(-1))


@pytest.mark.parametrize("name", TINY_MODELS)
def test_predictions_are_far_from_uniform_and_depend_on_distant_tokens(tiny_model, name):
    oracle = Transformers(tiny_model(name), "float64")
    rows = oracle.distributions(IDS)
    assert rows.std(-1).mean() > 2
    other_start = oracle.distributions(IDS[:20][::-1] + IDS[20:])
    assert (rows - other_start)[120:].abs().mean() > 0.01
