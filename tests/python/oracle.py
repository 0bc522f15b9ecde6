"""Logprobs from transformers: as it is, for a peer, and in true float64, for the oracle.

Even a float64 model of transformers computes its norms, rope, softmax and delta rule in float32. Rather than patch
each place, the oracle turns every request for float32 into one for float64, and fails if an op still gives less.
"""

import json
import re
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

torch.backends.cuda.matmul.allow_tf32 = False
torch.backends.cudnn.allow_tf32 = False
torch.backends.cuda.enable_cudnn_sdp(False)  # it compiles a kernel for each length
torch.set_num_threads(1)  # the models that run on the CPU are too small to gain from more


class WidenFloat32(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widen(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(widen, args), **{name: widen(value) for name, value in (kwargs or {}).items()})


class NarrowResultError(Exception):
    pass


class TrapNarrowResults(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for value in result if isinstance(result, (tuple, list)) else [result]:
            if isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64:
                raise NarrowResultError(f"{op} gave {value.dtype}")
        return result


@contextmanager
def true_float64():
    torch.set_default_dtype(torch.float64)
    try:
        with WidenFloat32(), TrapNarrowResults():
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def short_name(name):
    """A tensor's name without the prefixes that wrappers give the text model."""
    return re.sub(r"^(model\.|language_model\.)+", "", name)


def text_config(folder):
    saved = json.loads((folder / "config.json").read_text())
    return saved.get("text_config", saved)


def read_weights(folder, device="cpu"):
    return {
        short_name(name): tensor
        for file in sorted(folder.glob("*.safetensors"))
        for name, tensor in load_file(file, device).items()
    }


def matrices_of(name, parameter, stored):
    """Yields the stored names that make up a parameter, each with its part. transformers always fuses experts."""
    if name in stored or ".experts." not in name:
        yield name, parameter
        return
    owner, _, fused = name.rpartition(".")
    parts = fused.removesuffix("_proj").split("_")
    for expert, matrix in enumerate(parameter):
        for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
            yield f"{owner}.{expert}.{part}_proj.weight", rows


class Transformers:
    """A checkpoint's text model in one dtype. In float64 it is the oracle.

    `weights` stands in for the folder's tensors, by short name, and `overrides` changes its config.
    """

    def __init__(self, folder, dtype, device="cpu", weights=None, overrides=None):
        is_oracle = dtype == "float64"
        self.arithmetic = true_float64 if is_oracle else nullcontext
        self.rounding = nullcontext()  # see roundings.py
        config = AutoConfig.for_model(**text_config(folder) | (overrides or {}))
        # from_pretrained would have to convert the weights under the trap, and on the host.
        with self.arithmetic(), torch.device(device), no_init_weights():
            self.model = AutoModelForCausalLM.from_config(
                config,
                dtype=getattr(torch, dtype),
                attn_implementation="eager" if is_oracle else "sdpa",
                experts_implementation="eager",
            )
        self.model.eval().requires_grad_(False).tie_weights()
        weights = read_weights(folder, device) if weights is None else weights
        self.tensors = {}
        for name, parameter in self.model.named_parameters():
            self.tensors |= matrices_of(short_name(name), parameter, weights)
        for name, tensor in self.tensors.items():
            tensor.copy_(weights[name])
        self.routers = [module for name, module in self.model.named_modules() if name.endswith("mlp.gate")]

    def run(self, ids, routing=None):
        """Returns logprobs, where row i is for the token after ids[i], and router logits as [token][layer][expert].

        `routing` has the experts to take, as [token][layer][top_k], in place of the model's own choice.
        """
        router_logits = []

        def route(router, _inputs, output):
            logits = output[0]
            router_logits.append(logits)
            if routing is None:
                return output
            chosen = routing[:, len(router_logits) - 1].to(logits.device)
            shares = logits.softmax(-1, dtype=torch.float32).gather(1, chosen)
            if getattr(router, "norm_topk_prob", True):
                shares /= shares.sum(-1, keepdim=True)
            return logits, shares.to(logits.dtype), chosen

        with ExitStack() as hooks, self.arithmetic(), self.rounding:
            for router in self.routers:
                hooks.enter_context(router.register_forward_hook(route))
            logits = self.model(torch.tensor([ids], device=self.model.device), use_cache=False).logits[0]
            return logits.float().log_softmax(-1), torch.stack(
                router_logits, 1
            ).double().cpu() if self.routers else None

    def distributions(self, ids):
        return self.run(ids)[0]

    def score(self, ids):
        """The logprobs of all the tokens but the first."""
        return picked(self.distributions(ids[:-1]), ids[1:])


def picked(rows, ids):
    return rows[range(len(rows)), ids].double().cpu()
