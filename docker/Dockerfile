FROM python:3.11.13-slim-bookworm AS build

# PyPI's torch is the CUDA build, which is gigabytes larger.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source

RUN apt-get update && apt-get install --yes --no-install-recommends binutils

# The dependencies have a layer of their own, so that a change to the code rebuilds in seconds.
COPY docker/requirements.txt docker/shrink.sh ./
RUN python3 -m venv /opt/venv \
    && pip install --no-compile --no-deps --index-url "$TORCH_INDEX" --constraint requirements.txt torch \
    && pip install --no-compile --requirement requirements.txt \
    && cd /opt/venv/lib/python3.11/site-packages \
    && sh /source/shrink.sh

COPY . .
RUN pip install --no-deps --prefix /opt/project .


FROM python:3.11.13-slim-bookworm

RUN useradd --uid 10001 --create-home trainer && install -d -o trainer -m 700 /data && install -d /config
COPY --from=build /opt/venv /opt/venv
COPY --from=build /opt/project /opt/venv

ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 RL_HOST=0.0.0.0 RL_DATA_DIR=/data
USER 10001
WORKDIR /config
VOLUME /data
EXPOSE 8765
HEALTHCHECK --interval=30s --timeout=15s --start-period=5m CMD ["rl-server", "health"]
CMD ["rl-server", "serve"]
