"""From click logs to bundles."""

import os

# OpenMP reads this when PyTorch loads. By default an idle thread spins for milliseconds, and on a
# busy machine it then keeps the very thread that it waits for off the CPU.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")
