"""Setting PyTorch up for this machine."""

import ctypes
import os
import platform

import loky
import torch

from model_store.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def set_up_torch(wanted: str) -> torch.device:
    """The device for `auto`, `cpu` or `cuda`."""
    # Before any thread starts, since threads inherit it: weight decay ends in denormals.
    torch.set_flush_denormal(True)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(loky.cpu_count(only_physical_cores=True))
    if platform.libc_ver()[0] == "glibc":
        # Otherwise each step hands its tensors back to the kernel and faults them in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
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
