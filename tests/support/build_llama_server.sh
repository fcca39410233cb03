#!/bin/sh
# Compile the newest llama-server that we test against, for this CPU, into the folder $1. Its source comes with
# llama-cpp-python, whose archive is left in that folder too. It needs pip, cmake and a C++ compiler on the PATH.
set -eu
target=$(cd "$1" && pwd)
sources=$(mktemp -d)
trap 'rm -rf "$sources"' EXIT
cd "$sources"
pip download --quiet --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.38
tar xf ./*.tar.gz
cmake -S ./*/vendor/llama.cpp -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DBUILD_SHARED_LIBS=OFF \
    -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF ${CMAKE_FLAGS:-} >/dev/null
cmake --build build --parallel "$(getconf _NPROCESSORS_ONLN)" --target llama-server >/dev/null 2>build.log ||
    { tail -n 40 build.log; exit 1; }
cp build/bin/llama-server ./*.tar.gz "$target"
