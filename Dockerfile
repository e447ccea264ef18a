# docker build --target cpu .    or the target cuda or ray
FROM python:3.11-slim AS base
# The CPU device compiles its fused kernels at run time. Debian drops old versions, so no pins.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 tapewire \
    && install --directory --owner tapewire /data
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY client client
COPY service service
RUN pip install --no-cache-dir --constraint constraints.txt .
ENV TAPEWIRE_HOST=0.0.0.0 TAPEWIRE_PORT=8470 TAPEWIRE_DATA_DIR=/data
EXPOSE 8470
VOLUME /data
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import http.client as h, os, ssl, sys; at = '127.0.0.1', int(os.environ['TAPEWIRE_PORT']); c = h.HTTPSConnection(*at, context=ssl._create_unverified_context()) if os.environ.get('TAPEWIRE_TLS_CERT') else h.HTTPConnection(*at); c.request('GET', '/readyz'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["tapewire"]
CMD ["serve"]

# The CUDA libraries come as wheels, so the host needs only a driver.
FROM base AS cuda
ARG CUDA=cuda13
RUN pip install --no-cache-dir --constraint constraints.txt ".[${CUDA}]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility CUPY_CACHE_DIR=/data/cupy
USER 10001

# For a cluster's head, workers and front server. Cards need EXTRAS=ray,cuda13.
FROM base AS ray
ARG EXTRAS=ray
RUN pip install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0
USER 10001

FROM base AS cpu
USER 10001
