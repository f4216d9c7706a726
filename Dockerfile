# See "In a container" in docs/operation.md.
FROM python:3.12-slim

# Triton builds its launchers with a C compiler as it runs. CUDA itself comes with torch, and the driver from the host.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

COPY . /tmp/lanewise
RUN pip install --no-cache-dir /tmp/lanewise && rm -rf /tmp/lanewise

# Models, compiled kernels and round costs all lie under the one folder that is worth a volume.
RUN useradd --create-home lanewise && install --directory --owner lanewise /cache
USER lanewise
ENV XDG_CACHE_HOME=/cache TRITON_CACHE_DIR=/cache/triton NUMBA_CACHE_DIR=/cache/numba

EXPOSE 8080

# /health needs no key, and is asked at the last --port of the container's command. A first start downloads the model and
# compiles kernels, so failures count only after an hour, or once the server has answered.
HEALTHCHECK --interval=15s --timeout=10s --start-period=1h --retries=3 CMD \
    port=$(tr '\0=' '\n\n' < /proc/1/cmdline | sed -n '/^--port$/{n;p}' | tail -n 1); \
    no_proxy='*' python -c "import urllib.request as web; web.urlopen('http://127.0.0.1:${port:-8080}/health')"

ENTRYPOINT ["lanewise", "serve", "--host", "0.0.0.0"]
