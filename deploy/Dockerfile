# From the repository's root:
#   docker build -f deploy/Dockerfile -t selfright .                                      CUDA; runs on CPU too
#   docker build -f deploy/Dockerfile -t selfright --build-arg TORCH_INDEX_URL=URL .      CPU only, or another CUDA
# torch's wheels bring their own CUDA libraries, so the host needs only the driver: 580 or newer by default.
ARG PYTHON_IMAGE=python:3.11-slim

FROM ${PYTHON_IMAGE} AS build
ARG TORCH=2.13.0
ARG TORCH_INDEX_URL=""
ARG EXTRAS=""
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python -m venv /opt/selfright \
    && /opt/selfright/bin/pip install ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} "torch==$TORCH"
COPY . /source
RUN /opt/selfright/bin/pip install "/source${EXTRAS:+[$EXTRAS]}"

FROM ${PYTHON_IMAGE}
# On CUDA, Triton compiles C to launch its kernels. It keeps what it compiles in /data/.triton.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --user-group --home-dir /data --create-home selfright
COPY --from=build /opt/selfright /opt/selfright
# GKE mounts the driver in /usr/local/nvidia and does not tell the loader.
ENV PATH=/opt/selfright/bin:$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    HF_HOME=/data/huggingface \
    TRITON_HOME=/data \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    SELFRIGHT_HOST=0.0.0.0 \
    SELFRIGHT_PORT=8000
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
# Liveness, since Swarm and others replace an unhealthy container, and that would end a recovery.
HEALTHCHECK --interval=15s --timeout=10s --start-period=30s CMD ["python", "-c", \
    "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['SELFRIGHT_PORT'])); c.request('GET', '/health/live'); assert c.getresponse().status == 200"]
ENTRYPOINT ["selfright", "serve"]
