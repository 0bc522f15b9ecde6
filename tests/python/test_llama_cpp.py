"""Our writer and our reader could share a mistake, so llama.cpp runs the same files. Its programs must be on PATH."""

import inspect
import json
import shutil
import subprocess
import textwrap
import unicodedata

import gguf
import pytest
import torch

from completions import call
from gguf_metadata import tokenizer_metadata
from gguf_models import CONFIGS, prompt_logprobs, random_text, saved_model, score, serve_small
from gguf_writer import every_type, save_gguf, write_gguf
from program import SHARED

pytestmark = pytest.mark.skipif(not shutil.which("llama-results"), reason="llama.cpp is not on PATH")

FLOAT32_CACHE = ["--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"]
# A build with BLAS multiplies 32 tokens or more in float32, and uses the kernels that it generates with only for fewer.
OWN_KERNELS = ["--ubatch-size", 16]


def tool(name, *arguments):
    result = subprocess.run([f"llama-{name}", *map(str, arguments)], capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout


def llama_cpp_ids(file, text):
    prompt = file.with_suffix(".txt")
    prompt.write_bytes(text.encode())
    return json.loads(tool("tokenize", "-m", file, "-f", prompt, "--ids", "--no-escape", "--log-disable"))


def padded(file, text):
    """llama-results allocates too little unless the tokens are a multiple of four. Each digit is a token."""
    return f"{text}7" + "7" * (-len(llama_cpp_ids(file, f"{text}7")) % 4)


def run_llama_cpp(file, text, *flags):
    """Returns the ids of the text, and the logprobs of every token after each id but the last."""
    prompt, output = file.with_suffix(".txt"), file.with_suffix(".logits")
    prompt.write_text(text)
    tool("results", "-m", file, "-f", prompt, "-o", output, "-c", 1024, "-t", 1, "-ngl", 0, *flags)
    ids, logits = (torch.tensor(tensor.data) for tensor in gguf.GGUFReader(output).tensors)
    return ids.tolist(), logits.view(len(ids), -1)[:-1].log_softmax(-1)


def compare(file, *flags):
    """Returns the RMS difference of the logprobs."""
    text = padded(file, random_text(300))
    ids, theirs = run_llama_cpp(file, text, *flags)
    with serve_small(file) as address:
        assert call(address, "/tokenize", {"prompt": text})["tokens"] == ids
        return (score(address, ids) - theirs[range(len(theirs)), ids[1:]]).square().mean().sqrt().item()


@pytest.mark.parametrize("architecture", CONFIGS)
def test_every_family_gives_llama_cpps_logits(tmp_path, report, architecture):
    write_gguf(saved_model(architecture), tmp_path / "model.gguf", fuse_experts=architecture == "qwen35moe")
    difference = compare(tmp_path / "model.gguf", *FLOAT32_CACHE)
    report(f"{architecture} in F32 differs from llama.cpp by an RMS of {difference:.1e}")
    # llama.cpp takes GELU from a 16-bit table.
    assert difference < (3e-3 if architecture == "gemma3" else 1e-4)


def test_every_type_is_read_as_llama_cpp_reads_it(tmp_path):
    write_gguf(saved_model("qwen3"), tmp_path / "mixed.gguf", every_type())
    tool("quantize", "--allow-requantize", tmp_path / "mixed.gguf", tmp_path / "decoded.gguf", "F32", 1)
    tool("gguf-split", "--split-max-tensors", 10, tmp_path / "mixed.gguf", tmp_path / "part")
    ids = list(range(3, 100))
    with serve_small(tmp_path / "part-00001-of-00003.gguf") as ours, serve_small(tmp_path / "decoded.gguf") as theirs:
        assert score(ours, ids) == pytest.approx(score(theirs, ids), abs=3e-4)


@pytest.mark.parametrize(
    ("architecture", "mix"),
    [
        ("llama", "Q2_K"),
        ("qwen2", "Q3_K_M"),
        ("qwen3", "IQ4_XS"),
        ("qwen3", "IQ4_NL"),
        ("qwen3moe", "Q4_0"),
        ("qwen35", "Q4_K_M"),
        ("qwen35moe", "Q8_0"),
        ("gemma3", "Q5_K_M"),
    ],
)
def test_files_from_llama_quantize_load(tmp_path, architecture, mix):
    write_gguf(saved_model(architecture), tmp_path / "source.gguf")
    tool("quantize", tmp_path / "source.gguf", tmp_path / "model.gguf", mix, 1)
    # llama.cpp may round activations to 8 bits. Unrelated logits would differ by more than 2.
    assert compare(tmp_path / "model.gguf") < 0.25


def assert_same_ids(model, vocabulary, text):
    with serve_small(model, "--tokenizer", vocabulary) as address:
        assert call(address, "/tokenize", {"prompt": text})["tokens"] == llama_cpp_ids(vocabulary, text)


AWKWARD_TEXT = inspect.getsource(textwrap) + random_text(
    30000, 2, [*"aeT 1 27\n\t\r/.=-é東🙂ก้हि", "'s", "'LL", "the", " " * 5, " " * 14, "-" * 9]
)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["llama-bpe", "smaug-bpe", "tekken", "qwen2", "qwen35", "gpt-2", "smollm"])
def test_pre_tokenizers_give_llama_cpps_ids(real_model, tmp_path, name):
    keys = tokenizer_metadata(real_model, "llama", 49152) | {"tokenizer.ggml.pre": name}
    save_gguf(tmp_path / "vocabulary.gguf", "llama", keys, {})
    # llama.cpp's version of tekken's pattern leaves out combining marks.
    text = "".join(letter for letter in AWKWARD_TEXT if name != "tekken" or unicodedata.category(letter)[0] != "M")
    assert_same_ids(saved_model("qwen2"), tmp_path / "vocabulary.gguf", text)


@pytest.mark.shared
def test_sentencepiece_with_tied_scores_gives_llama_cpps_ids(tmp_path):
    vocabulary = shutil.copyfile(SHARED / "tokenizers/vectors/ggml-vocab-llama-spm.gguf", tmp_path / "vocabulary.gguf")
    assert_same_ids(saved_model("qwen2"), vocabulary, f"{AWKWARD_TEXT}</s>a<s> b")


def divergence(reference, tokens, logprobs):
    """The mean KL divergence from `reference`, over these tokens at each position and one class for all the others."""

    def classes(logprobs):
        chosen = logprobs.double().exp()
        return torch.cat([chosen, (1 - chosen.sum(-1, keepdim=True)).clamp(min=1e-6)], -1)

    wanted, got = classes(reference.gather(-1, tokens)), classes(logprobs)
    return (wanted * (wanted / got).log()).sum(-1).mean().item()


@pytest.mark.hub
@pytest.mark.parametrize("mix", ["Q4_K_M", "Q8_0"])
def test_a_real_model_diverges_no_more_than_in_llama_cpp(real_model, tmp_path, report, mix):
    source, file, decoded = (tmp_path / f"{name}.gguf" for name in ("source", "quantized", "decoded"))
    write_gguf(real_model, source, metadata={"tokenizer.ggml.pre": "smollm"})
    tool("quantize", source, file, mix, 2)
    tool("quantize", "--allow-requantize", file, decoded, "F32", 2)
    text = padded(file, inspect.getdoc(textwrap.TextWrapper) + inspect.getdoc(inspect))
    ids, theirs = run_llama_cpp(file, text, *OWN_KERNELS)
    original, same_values = (run_llama_cpp(model, text, *FLOAT32_CACHE)[1] for model in (source, decoded))
    worse = []
    for dtype in ("float32", "bfloat16", "auto"):
        with serve_small(file, dtype=dtype) as address:
            entries = [
                sorted(entry.items(), key=lambda item: -item[1])[:20] for entry in prompt_logprobs(address, ids, 20)
            ]
        tokens, ours = (torch.tensor([[item[i] for item in entry] for entry in entries]) for i in (0, 1))
        for name, reference in {"the original": original, "the file's values": same_values}.items():
            our_kl, their_kl = (divergence(reference, tokens, rows) for rows in (ours, theirs.gather(-1, tokens)))
            report(f"{mix} {dtype}, {len(ours)} positions, KL from {name}: {our_kl:.3e}, llama.cpp {their_kl:.3e}")
            worse += [(dtype, name)] * (our_kl > their_kl)
    assert not worse
