# Targets: serve (the default; CPU, no PyTorch), serve-cuda and train.
ARG BASE=python:3.14-slim-bookworm

FROM ${BASE} AS packages
ARG PIP_OPTIONS=""
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/source/constraints.txt
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends binutils && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY . .
# hadolint ignore=DL3013,SC2086
RUN python3 -m venv /opt/venv && pip install --no-compile $PIP_OPTIONS .

FROM packages AS serve-packages
RUN sh deploy/finish-image.sh slim

FROM packages AS serve-cuda-packages
# The two ONNX Runtime packages share their files, so the CPU one goes first.
# hadolint ignore=DL3013,SC2086
RUN pip uninstall -y onnxruntime \
    && pip install --no-compile $PIP_OPTIONS "onnxruntime-gpu[cuda,cudnn]==1.32.0" \
    && sh deploy/finish-image.sh

FROM packages AS train-packages
# hadolint ignore=DL3013,SC2086
RUN pip install --no-compile $PIP_OPTIONS ".[train]" && sh deploy/finish-image.sh

# The base without its package managers and manuals. Only a copy sheds their layers' weight.
FROM ${BASE} AS system
RUN useradd --uid 10001 --home-dir /tmp --no-create-home ctrserve \
    && install -d -o ctrserve -g ctrserve /store \
    && rm -rf /usr/share/man /usr/share/info /usr/share/locale /usr/share/perl* /usr/share/python-wheels \
        /usr/bin/perl* /usr/bin/apt* /usr/lib/apt /usr/lib/*/perl* /usr/lib/*/libapt* /usr/lib/*/gconv \
        /usr/local/lib/python3*/site-packages/* /usr/local/lib/python3*/ensurepip \
        /var/cache/* /var/lib/apt /var/lib/dpkg/info \
    && find /usr/share/doc -type f ! -name copyright -delete

FROM scratch AS runtime
# hadolint ignore=DL3067
COPY --from=system / /
ENV PATH=/opt/venv/bin:/usr/local/bin:/usr/bin:/bin \
    CTRSERVE_STORE=/store \
    CTRSERVE_HOST=0.0.0.0 \
    NUMBA_CACHE_DIR=/tmp/kernels \
    NUMBA_CPU_NAME=generic
USER 10001
WORKDIR /tmp
VOLUME /store
# Numba reads its compiled kernels only from a folder that it can write to.
ENTRYPOINT ["sh", "-c", "cp -r /opt/venv/kernels /tmp/ && exec ctrserve \"$@\"", "ctrserve"]

FROM runtime AS train
COPY --from=train-packages /opt/venv /opt/venv
HEALTHCHECK CMD ["sh", "-c", "cd /store/locks && ! flock --nonblock job-workers true"]
CMD ["worker"]

FROM runtime AS server
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=3m \
    CMD ["python", "-c", "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/readyz')"]
CMD ["serve"]

FROM server AS serve-cuda
ENV CTRSERVE_DEVICE=cuda
COPY --from=serve-cuda-packages /opt/venv /opt/venv

FROM server AS serve
COPY --from=serve-packages /opt/venv /opt/venv
