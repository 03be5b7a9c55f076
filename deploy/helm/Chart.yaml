apiVersion: v2
name: vllm-inferencer
description: A fast, exact inference server for small language models
version: 0.1.0
appVersion: 0.1.0
# For the preStop sleep action.
kubeVersion: ">=1.30.0-0"
