# A tag such as v0.1.0 publishes each platform's tarball and wheel as a GitHub release, once every platform's
# binary has given the release fixture's bits. A run started by hand on a branch only builds and checks.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95.0"

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - name: Compare the tag with the crate's version
        if: github.ref_type == 'tag'
        run: |
          version=$(cargo metadata --no-deps --format-version 1 | jq --raw-output '.packages[0].version')
          if [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "Cargo.toml has the version $version, so the tag must be v$version" >&2
            exit 1
          fi
      - run: make dist
      - run: make dist-check
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: target/dist/
          if-no-files-found: error

  publish:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          cat ./*/SHA256SUMS > SHA256SUMS
          mv ./*/*.whl ./*/*.tar.gz .
          sha256sum --check SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --verify-tag --notes "See docs/changelog.md." ./*.whl ./*.tar.gz SHA256SUMS
