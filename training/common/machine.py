"""Setting PyTorch up for this machine."""

import os

import loky
import torch

from model_store.common.errors import UserError


def set_up_torch(wanted: str) -> torch.device:
    """The device for `auto`, `cpu` or `cuda`."""
    # Before any thread starts, since threads inherit it: weight decay ends in denormals.
    torch.set_flush_denormal(True)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(loky.cpu_count(only_physical_cores=True))
    if wanted == "cpu" or not torch.cuda.is_available():
        if wanted == "cuda":
            raise UserError(f"Cannot use --device cuda: PyTorch {torch.__version__} finds no GPU.")
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    return torch.device("cuda", torch.cuda.current_device())


def has_fast_bfloat16(device: torch.device) -> bool:
    """Emulated, bfloat16 is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
