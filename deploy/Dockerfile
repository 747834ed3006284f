# From the repository's root:
#   docker build -f deploy/Dockerfile -t shardbot:cpu .
#   docker build -f deploy/Dockerfile -t shardbot:cuda --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cu130 .
# CUDA's libraries come with torch's wheels and the driver from the host, so the two differ only in that index.
FROM python:3.12-slim-trixie

ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu

# The xfail tests that use torch.compile need g++.
RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap ca-certificates g++ git tini \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/shardbot \
    && /opt/shardbot/bin/pip install --no-cache-dir --index-url "$TORCH_INDEX" torch==2.13.0

COPY pyproject.toml README.md /src/
COPY bot /src/bot
COPY validator /src/validator
RUN /opt/shardbot/bin/pip install --no-cache-dir /src \
    && useradd --uid 10001 --create-home --home-dir /var/lib/shardbot shardbot

ENV PATH=/opt/shardbot/bin:/usr/local/bin:/usr/bin:/bin
ENV SHARDBOT_HOST=0.0.0.0
ENV SHARDBOT_STATE_DIR=/var/lib/shardbot/state
ENV SHARDBOT_CACHE=/var/lib/shardbot/cache
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
WORKDIR /var/lib/shardbot
VOLUME /var/lib/shardbot
EXPOSE 8080
ENTRYPOINT ["tini", "--", "shardbot"]
CMD ["serve"]
