# logitpack for an inf2 host, with Neuron SDK 2.33. THIS IMAGE HAS NOT BEEN BUILT OR RUN.
#
# The host needs AWS's driver, aws-neuronx-dkms. Give one --device for each chip in /dev/neuron*.
#
#   docker build --tag logitpack .
#   docker run --rm --device /dev/neuron0 --cap-add IPC_LOCK \
#       --volume logitpack-cache:/cache --volume "$PWD:/data" logitpack selftest
#
# Any other command can take the place of `selftest`. /cache keeps compiled binaries and downloaded
# models between runs. To serve, add `--publish 127.0.0.1:8000:8000` before the image's name, and
# run `serve MODEL --host 0.0.0.0`.

FROM public.ecr.aws/docker/library/ubuntu:24.04 AS base
ARG DEBIAN_FRONTEND=noninteractive
# neuronx-cc needs libxml2.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libxml2 python3 \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/venv/bin:/opt/aws/neuron/bin:$PATH


FROM base AS builder
ARG NEURONX_CC_VERSION=2.28.7631.0
ARG EXTRAS=neuron,serve
RUN apt-get update \
    && apt-get install --yes --no-install-recommends build-essential python3-dev python3-venv
WORKDIR /source
# PyTorch's default build would bring several GB of CUDA libraries.
COPY constraints.txt .
RUN python3 -m venv /opt/venv \
    && python3 -m venv /opt/uv \
    && /opt/uv/bin/pip install uv \
    && /opt/uv/bin/uv pip install --python /opt/venv --link-mode copy --torch-backend cpu \
        --constraints constraints.txt torch
COPY . .
RUN pip install --extra-index-url https://pip.repos.neuron.amazonaws.com \
    "neuronx-cc==$NEURONX_CC_VERSION" ".[$EXTRAS]"


FROM base
# The runtime must be no older than the compiler.
ARG RUNTIME_VERSION=2.35.30.0
ARG COLLECTIVES_VERSION=2.35.43.0
ARG TOOLS_VERSION=2.33.38.0
ARG NEURON_APT=https://apt.repos.neuron.amazonaws.com
ADD --chmod=644 $NEURON_APT/GPG-PUB-KEY-AMAZON-AWS-NEURON.PUB /etc/apt/keyrings/neuron.asc
# AWS's own Ubuntu 24.04 images also take the packages for jammy.
RUN echo "deb [signed-by=/etc/apt/keyrings/neuron.asc] $NEURON_APT jammy main" \
        > /etc/apt/sources.list.d/neuron.list \
    && apt-get update \
    && apt-get install --yes --no-install-recommends \
        "aws-neuronx-runtime-lib=$RUNTIME_VERSION*" \
        "aws-neuronx-collectives=$COLLECTIVES_VERSION*" \
        "aws-neuronx-tools=$TOOLS_VERSION*" \
    && rm -rf /var/lib/apt/lists/*
COPY --from=builder /opt/venv /opt/venv
ENV LD_LIBRARY_PATH=/opt/aws/neuron/lib \
    LOGITPACK_CACHE_DIR=/cache/logitpack \
    HF_HOME=/cache/huggingface
RUN neuronx-cc --version && logitpack --version
VOLUME /cache
WORKDIR /data
ENTRYPOINT ["logitpack"]
CMD ["--help"]
