# docs/guide/containers.md describes this image. One image serves a CPU and a GPU: torch brings CUDA with it.
FROM python:3.11-slim-bookworm

# On a GPU, Triton compiles its launcher when the server starts.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

RUN useradd --uid 1000 --create-home duplex \
    && install --directory --owner duplex --group duplex /models /data

ARG EXTRAS=""
WORKDIR /opt/duplex-server
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY assets assets
COPY model model
COPY server server
COPY web web
RUN python -m venv venv \
    && venv/bin/pip install --no-cache-dir --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}"

# Ray asks the clouds' metadata addresses where it runs unless this file exists, and reports unless the URL is empty.
RUN echo "{}" > /home/duplex/ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL="" \
    RAY_worker_niceness=0

ENV PATH=/opt/duplex-server/venv/bin:$PATH \
    HF_HOME=/models/huggingface \
    TRITON_CACHE_DIR=/models/triton \
    DUPLEX_CACHE=/models/duplex-server \
    DUPLEX_DATA_DIR=/data \
    DUPLEX_HOST=0.0.0.0 \
    DUPLEX_PORT=8000

USER 1000:1000
WORKDIR /home/duplex
VOLUME ["/models", "/data"]
EXPOSE 8000

# The first start downloads the models.
HEALTHCHECK --interval=15s --timeout=5s --start-period=60m --retries=4 \
    CMD ["python", "-c", "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['DUPLEX_PORT'])); c.request('GET', '/readyz'); sys.exit(c.getresponse().status != 200)"]

CMD ["duplex-server"]
