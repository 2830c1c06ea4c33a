name: Release

on:
  push:
    tags: ["v*"]

permissions: {}

jobs:
  build:
    strategy:
      matrix:
        include:
          - {architecture: amd64, runner: ubuntu-24.04}
          - {architecture: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    permissions: {contents: read, packages: write}
    env:
      ARCHITECTURE: ${{ matrix.architecture }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - name: Check that the tag is the package's version
        run: grep -x "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
      - name: Build the wheel
        run: python -m pip wheel --no-deps --wheel-dir dist .
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.architecture }}
          path: dist/*.whl
          if-no-files-found: error
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Build, try and push the image
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:$GITHUB_REF_NAME-$ARCHITECTURE
          docker build --file deploy/Containerfile --tag "$image" \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
          docker run --rm --privileged "$image" doctor
          docker push "$image"

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions: {contents: write, packages: write}
    steps:
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Give both images one name
        run: |
          name=ghcr.io/${GITHUB_REPOSITORY,,}
          docker buildx imagetools create --tag "$name:$GITHUB_REF_NAME" --tag "$name:latest" \
            "$name:$GITHUB_REF_NAME"-{amd64,arm64}
      - uses: actions/download-artifact@v4
        with: {pattern: wheel-*, merge-multiple: true, path: dist}
      - name: Attach the wheels to a release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --generate-notes dist/*
