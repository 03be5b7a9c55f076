# From the repository's root:
#   docker build -f deploy/Dockerfile -t vllm-inferencer:0.1.0 .
#   docker build -f deploy/Dockerfile -t vllm-inferencer:0.1.0-cuda --build-arg DEVICE=cuda .
# The image has no weights. They are fetched into /models.
# The server listens on every address, so it starts only with a key, with --tenants or with --no-auth:
#   docker run -p 3000:3000 -e INFERENCER_API_KEY vllm-inferencer:0.1.0
ARG DEVICE=cpu

FROM rust:1.95-bookworm AS cpu-tools
FROM debian:bookworm-slim AS cpu-base

FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS cuda-tools
COPY --from=cpu-tools /usr/local/rustup /usr/local/rustup
COPY --from=cpu-tools /usr/local/cargo /usr/local/cargo
# The oldest GPU that the image runs on: 86 for an RTX 3060, 90 for an H100.
ARG CUDA_COMPUTE_CAP=86
ENV RUSTUP_HOME=/usr/local/rustup CARGO_HOME=/usr/local/cargo PATH=/usr/local/cargo/bin:$PATH \
    CUDA_COMPUTE_CAP=$CUDA_COMPUTE_CAP FEATURES=cuda

FROM nvidia/cuda:13.0.1-runtime-ubuntu24.04 AS cuda-base
# Without its GPU it must fail, and not run slowly on the CPU.
ENV INFERENCER_DEVICE=cuda

FROM ${DEVICE}-tools AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock build.rs ./
COPY benches/bandwidth.rs benches/
COPY src src/
RUN cargo build --release --locked --features "${FEATURES:-}"

FROM ${DEVICE}-base
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* && install -d -o 65532 -g 65532 /models
COPY --from=build /source/target/release/vllm_inferencer /usr/local/bin/
USER 65532:65532
ENV HF_HOME=/models INFERENCER_HOST=0.0.0.0
EXPOSE 3000
ENTRYPOINT ["vllm_inferencer"]
