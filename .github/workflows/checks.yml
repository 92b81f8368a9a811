name: Checks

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
  nox:
    name: ${{ matrix.sessions }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", sessions: lint types docs }
          - { python: "3.11", sessions: wheels install scaffolds }
          - { python: "3.11", sessions: lowest, programs: true }
          - { python: "3.11", sessions: tests-3.11, programs: true }
          - { python: "3.12", sessions: tests-3.12, programs: true }
          - { python: "3.13", sessions: tests-3.13, programs: true }
          - { python: "3.14", sessions: tests-3.14, programs: true }
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install nox uv
      - name: Install the programs that tests use
        if: matrix.programs
        # The runner comes with Chromium and Node.js. Ubuntu 24.04 keeps user namespaces, which
        # bubblewrap needs, from programs that have no AppArmor profile.
        run: |
          sudo apt-get update
          sudo apt-get install -y postgresql bubblewrap tmux
          sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: nox --error-on-missing-interpreters -s ${{ matrix.sessions }}
