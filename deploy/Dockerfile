# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu -t zoofuse:0.2.0-cpu .
#   docker build -f deploy/Dockerfile --target gpu -t zoofuse:0.2.0-gpu .
# --build-arg RUNTIMES="cpu:1.23 cuda:1.27" adds the onnxruntime releases that targets name in `runtime`.
# Both share one base, because Ray needs the same Python on every node, down to the patch number.

FROM python:3.14.8-slim-trixie AS base
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1 \
    ORT_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_TELEMETRY=1 RAY_USAGE_STATS_ENABLED=0 \
    RAY_AUTH_MODE=token RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO=1
# By default Ray replaces idle workers between stages, and each new one imports onnx again.
ENV RAY_idle_worker_killing_time_threshold_ms=600000
RUN useradd --create-home --uid 1000 zoofuse
WORKDIR /home/zoofuse
# Ray's `default` extra holds the Jobs API.
RUN --mount=target=/src pip install --constraint /src/constraints.txt /src "ray[default]"
CMD ["zoofuse", "--help"]

FROM base AS gpu
# The CUDA libraries come from the onnxruntime wheel's own extras, so they match it. The node supplies the driver.
RUN --mount=target=/src pip install --constraint /src/constraints.txt --constraint /src/deploy/cuda-constraints.txt \
    "onnxruntime-gpu[cuda,cudnn]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver there, and tells the loader nothing.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000
ARG RUNTIMES
RUN UV_NO_CACHE=1 python -m workflow.trial.runtimes $RUNTIMES

FROM base AS cpu
USER 1000
ARG RUNTIMES
RUN UV_NO_CACHE=1 python -m workflow.trial.runtimes $RUNTIMES
