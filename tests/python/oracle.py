"""Logprobs from transformers: as it is, for a peer, and in true float64, for the oracle.

Even a float64 model of transformers computes its norms, rope, softmax and delta rule in float32. Rather than patch
each place, the oracle turns every request for float32 into one for float64, and fails if an op still gives less.
"""

from contextlib import contextmanager, nullcontext

import torch
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig
from transformers.initialization import no_init_weights

from random_models import model_class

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


class Transformers:
    """A checkpoint in one dtype. In float64 it is the oracle."""

    def __init__(self, folder, dtype, device="cpu"):
        is_oracle = dtype == "float64"
        self.arithmetic = true_float64 if is_oracle else nullcontext
        config = AutoConfig.from_pretrained(folder)
        # from_pretrained would have to convert the weights under the trap, and on the host.
        with self.arithmetic(), torch.device(device), no_init_weights():
            self.model = model_class(config).from_config(
                config, dtype=getattr(torch, dtype), attn_implementation="eager" if is_oracle else "sdpa"
            )
        self.model.eval().tie_weights()
        parameters = dict(self.model.requires_grad_(False).named_parameters())
        for file in folder.glob("*.safetensors"):
            for name, tensor in load_file(file, device).items():
                parameters.pop(name).copy_(tensor)
        assert not parameters, f"not in the checkpoint: {list(parameters)}"

    def distributions(self, ids):
        """Row i has the logprob of every token as the one after ids[i]."""
        with self.arithmetic():
            logits = self.model(torch.tensor([ids], device=self.model.device), use_cache=False).logits[0]
            return logits.float().log_softmax(-1)

    def score(self, ids):
        """The logprobs of all the tokens but the first."""
        rows = self.distributions(ids[:-1])
        return rows[range(len(rows)), ids[1:]].double().cpu()
