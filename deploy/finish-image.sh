#!/bin/sh
# Readies an image's virtual environment. With "slim", first drops what serving never loads.
set -eu
pip uninstall -y pip setuptools
cd /opt/venv/lib/python3*/site-packages
if [ "${1:-}" = slim ]; then
    rm -rf pyarrow/include pyarrow/src pyarrow/*flight* pyarrow/*s3* \
        pyarrow/*azure* pyarrow/*gcs* onnxruntime/capi/libonnxruntime.so* \
        onnxruntime/transformers onnxruntime/quantization onnxruntime/tools
    find numba numpy llvmlite pyarrow -name tests -type d -prune -exec rm -rf {} +
    find . -name '*.pyi' -delete -o -name '*.pyx' -delete -o -name '*.pxi' -delete
    find llvmlite numba onnxruntime pyarrow uvloop hiredis httptools msgspec \
        -name '*.so*' -type f -exec strip --strip-unneeded {} +
fi
# Caches are checked against their sources' times, and an image layer keeps whole seconds only.
find . -name '*.py' -exec touch -d @1700000000 {} +
# Importing compiles the bytecode and the kernels that a start needs, for any CPU.
env -u PYTHONDONTWRITEBYTECODE NUMBA_CACHE_DIR=/opt/venv/kernels NUMBA_CPU_NAME=generic python -c "
import ctrserve.cli, service.app, service.server, service.scoring.redis_tier, service.connections.limits
import training.feedback.monitor, training.forgetting.forget, training.table_upload
from ctrserve.options import can_train
if can_train():
    import training.jobs.job, training.pipeline
"
chmod -R a+rX /opt/venv/kernels
