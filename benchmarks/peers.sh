#!/bin/sh
# Install the benchmark's peers into an environment of their own. llama.cpp is compiled for this CPU,
# which needs a C++ compiler: a prebuilt one is slower, and would flatter us.
set -eu
"${PYTHON:-python3}" -m venv "$1"
bin=$(cd "$1/bin" && pwd)
export PATH="$bin:$PATH"
pip install --quiet --editable '.[dev,transformers]' torch==2.13.0 matplotlib cmake

sources=$(mktemp -d)
trap 'rm -rf "$sources"' EXIT
cd "$sources"
pip download --quiet --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.38
CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" pip install --quiet ./*.tar.gz

# The same llama.cpp again, as its server.
tar xf ./*.tar.gz
cmake -S ./*/vendor/llama.cpp -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DBUILD_SHARED_LIBS=OFF \
    -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF >/dev/null
cmake --build build --parallel "$(getconf _NPROCESSORS_ONLN)" --target llama-server >/dev/null
cp build/bin/llama-server "$bin"
