# ssd-tune with its server. This file has not been built: docs/several-machines.md says what was checked.
FROM python:3.11-slim-bookworm

# The CPU kernels and Triton's launchers are compiled at run time. The base image has Python's headers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# PyPI's torch brings CUDA's libraries. The host's container runtime supplies the driver.
COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[serve]"

RUN useradd --create-home --uid 1000 ssd
USER 1000
WORKDIR /home/ssd
EXPOSE 8000
ENTRYPOINT ["ssd-tune"]
CMD ["--help"]
