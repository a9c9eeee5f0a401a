name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    # Debian, because Ubuntu's chromium is a snap. It also gives .ci/run the root that apt needs.
    container:
      image: python:3.11-bookworm
      options: --init --shm-size 2g
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: models-${{ hashFiles('tests/support/server.py', 'tests/vllm/test_models.py') }}
      # It runs `make test` and `make test-vllm`.
      - run: .ci/run
        env:
          # Optional: a repository variable with PyTorch's CPU index spares the download of CUDA.
          TORCH_INDEX_URL: ${{ vars.TORCH_INDEX_URL }}
