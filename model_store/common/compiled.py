"""Numba kernels, compiled for the types in their annotations.

A fixed signature means that no request ever waits for the compiler. Numba's cache watches only a
kernel's own file, so a kernel and its helpers stay together in one module.
"""

from collections.abc import Callable
from typing import Annotated, Any, cast

import numba
import numpy as np
from numpy.typing import NDArray


def _array(dtype: str, dimensions: int) -> Any:
    return numba.types.Array(getattr(numba, dtype), dimensions, "C", readonly=True)


Int = Annotated[int, numba.int64]
Float = Annotated[float, numba.float64]
Bytes = Annotated[NDArray[np.uint8], _array("uint8", 1)]
ByteMatrix = Annotated[NDArray[np.uint8], _array("uint8", 2)]
Ints = Annotated[NDArray[np.int64], _array("int64", 1)]
IntMatrix = Annotated[NDArray[np.int64], _array("int64", 2)]
IdMatrix = Annotated[NDArray[np.int32], _array("int32", 2)]
Keys = Annotated[NDArray[np.uint64], _array("uint64", 1)]
KeyMatrix = Annotated[NDArray[np.uint64], _array("uint64", 2)]
FloatMatrix = Annotated[NDArray[np.float32], _array("float32", 2)]
Doubles = Annotated[NDArray[np.float64], _array("float64", 1)]
DoubleMatrix = Annotated[NDArray[np.float64], _array("float64", 2)]
KeyPairs = Annotated[NDArray[np.uint64], _array("uint64", 3)]
# A kernel may write only to these.
WritableDoubles = Annotated[NDArray[np.float64], numba.float64[:, ::1]]
WritableIds = Annotated[NDArray[np.int32], numba.int32[:, ::1]]
WritableWeights = Annotated[NDArray[np.float32], numba.float32[:, ::1]]
WritableKeys = Annotated[NDArray[np.uint64], numba.uint64[:, ::1]]
WritableStatus = Annotated[NDArray[np.uint8], numba.uint8[:, ::1]]


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL."""
    hints = function.__annotations__
    signature = tuple(hint.__metadata__[0] for name, hint in hints.items() if name != "return")
    try:
        return cast(Function, numba.njit(signature, cache=True, nogil=True)(function))
    except RuntimeError:  # There is nowhere to write the cache, so each start compiles.
        return cast(Function, numba.njit(signature, nogil=True)(function))


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only kernels call. It must not allocate arrays.

    Without the runtime, passing an array costs no atomic reference count.
    """
    return cast(Function, numba.njit(_nrt=False, forceinline=True)(function))
