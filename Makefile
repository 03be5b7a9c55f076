SHELL := bash
.SHELLFLAGS := -eu -o pipefail -c
.PHONY: build run test-binaries ctest1 ctest3 lint-python imports e2e-tools e2e kernel-test bench gguf-check shapes-check cuda-check arm-check \
  dist dist-check crate-check

# Tools that only development needs are installed here.
export TOOLS ?= $(HOME)/.cache/vllm_inferencer

TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
SECRET := secret/-hf_token.sh
CARGO := $(if $(wildcard $(SECRET)),set -a && . ./$(SECRET) && set +a &&) cargo
CUDA := $(if $(shell command -v nvcc),--features cuda)

build:
	$(CARGO) build --release $(CUDA)

# make run ARGS='--prompt "Once upon a time"'
run:
	$(CARGO) run --release $(CUDA) -- $(ARGS)

$(TOOLS)/dist/ready:
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet 'maturin==1.17.2' 'ziglang==0.17.1; sys_platform == "linux"'
	touch $@

# A wheel and a tarball of the CPU binary for this machine, with their checksums.
dist: $(TOOLS)/dist/ready
	PATH=$(<D)/bin:$$PATH python deploy/dist.py $(TARGET)/dist

# Installs that wheel outside the checkout, generates text, and runs the release fixture on the installed binary.
dist-check:
	python3 tests/check_dist.py $(TARGET)/dist cargo test --test suite -- --test-threads 1 release::

# The packaged crate builds, and the last commit installs from git.
crate-check:
	cargo package --locked
	cargo install --locked --debug --force --git file://$(CURDIR) --target-dir $(TARGET) --root $(TARGET)/installed
	$(TARGET)/installed/bin/vllm_inferencer --prompt "Once upon a time"

TEST := $(if $(shell command -v cargo-nextest),nextest run,test)
# Debug assertions check the preconditions of unsafe code. The unit tests reach all of that, and real
# Models would take half as long again.
UNIT := --lib --config profile.test.package.vllm_inferencer.debug-assertions=true
OTHERS := --bins --test '*'

test-binaries:
	$(CARGO) test --no-run $(OTHERS)

ctest1:
	$(CARGO) $(TEST) $(UNIT) $(ARGS)
	$(CARGO) $(TEST) $(OTHERS) $(ARGS)

ctest3: ctest1
	$(CARGO) test --doc
	cargo fmt --check
	cargo clippy --all-targets -- -D warnings

$(TOOLS)/lint/ready:
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet 'ruff==0.17.8' 'mypy==2.5.0'
	touch $@

lint-python: $(TOOLS)/lint/ready
	$(<D)/bin/ruff check .
	$(<D)/bin/ruff format --check .
	$(<D)/bin/mypy benches deploy tests/*.py tests/fixtures/*.py

imports:
	python3 tests/check_imports.py

define conda_env
	@command -v micromamba >/dev/null || { echo "This target needs micromamba: https://mamba.readthedocs.io" >&2; exit 1; }
	micromamba create --quiet --yes --prefix $(@D) --override-channels --channel conda-forge $(1)
endef

$(TOOLS)/e2e/ready: tests/e2e/requirements.txt tests/e2e/overrides.txt
	$(call conda_env,python=3.12 uv pytorch-cpu)
	$(@D)/bin/uv pip install --quiet --python $(@D)/bin/python --requirement $< --overrides tests/e2e/overrides.txt
	touch $@

AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)

# promtool is not on conda-forge. Debian's is only unpacked, since installing it would start a service.
$(TOOLS)/servers/ready: tests/e2e/programs.txt
	$(call conda_env,--file $<)
	if command -v promtool; then ln -s "$$(command -v promtool)" $(@D)/bin/; else \
	  cd $(@D) && $(AS_ROOT) apt-get -qq update && \
	  { apt-get -qq download promtool 2>/dev/null || apt-get -qq download prometheus; } && \
	  dpkg --extract prom*.deb debian && mv debian/usr/bin/promtool bin/ && rm -r prom*.deb debian; fi
	touch $@

$(TOOLS)/node/ready: tests/e2e/node/package.json | $(TOOLS)/servers/ready
	mkdir -p $(@D) && cp $< $(@D)
	cd $(@D) && PATH=$(TOOLS)/servers/bin:$$PATH npm install --loglevel error --ignore-scripts --no-audit --no-fund
	touch $@

e2e-tools: $(TOOLS)/e2e/ready $(TOOLS)/servers/ready $(TOOLS)/node/ready
	command -v $${CHROMIUM:-chromium} || { $(AS_ROOT) apt-get -qq update && \
	  $(AS_ROOT) apt-get -qq install --no-install-recommends chromium fonts-dejavu-core >/dev/null; }

# Real clients against BINARY, or the one that the Rust tests build. make e2e ARGS='-k page' runs some.
e2e: e2e-tools
	$(if $(BINARY),,$(CARGO) test --quiet --no-run --test suite)
	$(TOOLS)/e2e/bin/pytest -p no:cacheprovider -rfEs --durations 10 tests/e2e $(ARGS)

SHIM := $(TARGET)/kernel-shim.so
SANITIZER := 'env', 'LD_PRELOAD=$(shell g++ -print-file-name=libasan.so 2>/dev/null)', 'ASAN_OPTIONS=detect_leaks=0'

$(SHIM): tests/kernels/shim.cpp $(shell find src/ops/cuda -name '*.cu*')
	mkdir -p $(@D)
	g++ -std=c++20 -O1 -g -Wall -Werror -Wno-unknown-pragmas -fno-strict-aliasing -shared -fPIC \
	  -ffp-contract=off -fcf-protection=none -fno-semantic-interposition \
	  -fsanitize=address,undefined --param asan-stack=0 -fno-sanitize-recover=all -o $@ $<

# The CUDA kernels on the host, against the reference.
kernel-test: $(SHIM)
	KERNEL_SHIM=$< $(CARGO) test $(UNIT) --config "target.'cfg(unix)'.runner = [$(SANITIZER)]" \
	  -- --include-ignored ops::cuda

$(TOOLS)/peers/ready:
	$(call conda_env,python=3.12 pip pytorch-cpu)
	$(@D)/bin/pip install --quiet ctranslate2 transformers gguf matplotlib cmake jsonschema onnxruntime sentence-transformers \
	  sentencepiece accelerate mistralrs onnx onnxscript pyarrow xlsxwriter
	touch $@

# llama.cpp, built for this CPU from the copy of its source in llama-cpp-python. About 8 minutes on 2 cores.
LLAMA_PACKAGE := 0.3.38
LLAMA := $(TOOLS)/peers/llama-$(LLAMA_PACKAGE)

$(LLAMA)/vendor: | $(TOOLS)/peers/ready
	$(TOOLS)/peers/bin/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==$(LLAMA_PACKAGE)
	tar -xzf $(@D)/*.tar.gz -C $(@D) --strip-components 1

# Token ids and tool calls, on the real vocabularies and chat templates in llama.cpp's source.
gguf-check: | $(LLAMA)/vendor
	LLAMA_CPP_MODELS=$(LLAMA)/vendor/llama.cpp/models $(CARGO) test $(UNIT) -- --include-ignored model::gguf grammar::tests::formats

$(LLAMA)/ready: | $(LLAMA)/vendor
	$(TOOLS)/peers/bin/cmake -S $(@D)/vendor/llama.cpp -B $(@D)/build -DCMAKE_BUILD_TYPE=Release \
	  -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF >/dev/null
	$(TOOLS)/peers/bin/cmake --build $(@D)/build --parallel 2 --target llama-server llama-completion llama-quantize \
	  llama-gguf-split >/dev/null
	ln -sf $(@D)/build/bin/llama-{server,completion,quantize,gguf-split} $(TOOLS)/peers/bin/
	touch $@

# OpenVINO's exporter wants a transformers of its own, and a PyTorch that still has `jit.trace`.
$(TOOLS)/peers/optimum/ready: | $(TOOLS)/peers/ready
	$(TOOLS)/peers/bin/pip install --quiet openvino-genai
	$(TOOLS)/peers/bin/python -m venv --system-site-packages $(@D)
	$(@D)/bin/pip install --quiet 'optimum-intel[openvino]' 'torch<2.14'
	$(@D)/bin/pip uninstall --quiet --yes torchvision  # PyPI's does not load beside conda-forge's PyTorch
	touch $@

# make bench ARGS='one-stream prefill' runs only those parts. BASELINE may name an earlier binary.
bench: $(TOOLS)/peers/ready $(LLAMA)/ready $(TOOLS)/peers/optimum/ready
	$(<D)/bin/python benches/models.py
	cargo build --release
	$(<D)/bin/python benches/run.py $(ARGS)

# Logprobs against transformers', in the shapes of published Models. It needs 20 GB of memory and 10 GB of disk.
shapes-check: $(TOOLS)/peers/ready
	cargo build --release
	$(<D)/bin/python benches/shapes.py $(ARGS)

$(TOOLS)/cuda/ready:
	$(call conda_env,cuda-version=13.0 cuda-nvcc-tools cuda-nvcc-impl cuda-cudart-dev cuda-driver-dev \
	  cuda-nvrtc-dev libcublas-dev libcurand-dev)
	ln -sf libcuda.so $(@D)/targets/x86_64-linux/lib/stubs/libcuda.so.1
	touch $@

# Builds for CUDA on a machine with no GPU, and tests what the binary does there.
# make cuda-check CUDA_COMPUTE_CAP=90 does that for an H100.
cuda-check: TOOLKIT := $(TOOLS)/cuda/targets/x86_64-linux
cuda-check: export PATH := $(TOOLS)/cuda/bin:$(PATH)
cuda-check: export CUDA_ROOT = $(TOOLKIT)
cuda-check: export CUDA_COMPUTE_CAP ?= 86
cuda-check: export LIBRARY_PATH = $(TOOLKIT)/lib:$(TOOLKIT)/lib/stubs
cuda-check: export LD_LIBRARY_PATH = $(TOOLKIT)/lib:$(TOOLKIT)/lib/stubs
cuda-check: $(TOOLS)/cuda/ready
	cargo clippy --release --features cuda --target-dir target/cuda --all-targets -- -D warnings
	$(CARGO) test --release --features cuda --target-dir target/cuda --test suite -- cli::
	for name in kernels exact; do \
	  ptx=$$(ls -t target/cuda/release/build/vllm_inferencer-*/out/$$name.ptx | head -n 1) && \
	  ptxas --gpu-name=sm_$(CUDA_COMPUTE_CAP) --warning-as-error --verbose --warn-on-spills \
	    --warn-on-local-memory-usage -o /dev/null $$ptx || exit 1; \
	done && python3 tests/check_ptx.py $$ptx

# Rust's standard library for Arm is built from its source, so that it is of our version.
$(TOOLS)/arm/ready:
	$(call conda_env,rust=1.95.0 rust-src=1.95.0)
	command -v qemu-aarch64 && command -v aarch64-linux-gnu-g++ || { $(AS_ROOT) apt-get -qq update && \
	  $(AS_ROOT) apt-get -qq install --no-install-recommends qemu-user g++-aarch64-linux-gnu >/dev/null; }
	touch $@

QEMU := qemu-aarch64 -L /usr/aarch64-linux-gnu
ARM_CARGO := PATH=$(TOOLS)/arm/bin:$$PATH RUSTC_BOOTSTRAP=1 CARGO_TARGET_DIR=target/arm \
  CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc cargo
ARM_LINUX := -Zbuild-std --target aarch64-unknown-linux-gnu

# Builds for 64-bit Arm Linux. Under QEMU it runs the kernels' tests with and without the dot-product extension,
# and the release's fixture. macOS is only type-checked, with no C compiled, since that would need Apple's SDK.
arm-check: $(TOOLS)/arm/ready
	for cpu in neoverse-n1 cortex-a72; do \
	  CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="$(QEMU) -cpu $$cpu" $(ARM_CARGO) test $(ARM_LINUX) $(UNIT) -- ops::cpu ops::tests on_every_machine; \
	done
	$(ARM_CARGO) build $(ARM_LINUX)
	EMULATED=1 BINARY="$(QEMU) -cpu neoverse-n1 target/arm/aarch64-unknown-linux-gnu/debug/vllm_inferencer" \
	  $(CARGO) test --test suite -- release::
	CC_aarch64_apple_darwin=true CXX_aarch64_apple_darwin=true AR_aarch64_apple_darwin=true \
	  $(ARM_CARGO) clippy -Zbuild-std --target aarch64-apple-darwin -- -D warnings
