name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  x86:
    name: make ${{ matrix.targets }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        targets: [lint test, demo docs, test-integrations, test-oldest, test-newest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # PyPI's PyTorch brings the CUDA libraries, and needs the room.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make ${{ matrix.targets }}
      # The test of two hosts was skipped above, since network namespaces need root.
      - if: matrix.targets == 'lint test'
        run: sudo make test ARGS="tests/torch/distributed -k two_hosts"

  arm:
    name: make test-arm
    runs-on: ubuntu-24.04
    container: debian:bookworm
    timeout-minutes: 180
    steps:
      - run: apt-get update && apt-get install -y git make python3-venv qemu-user-static
      - uses: actions/checkout@v4
      - run: make test-arm
