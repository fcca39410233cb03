#!/bin/sh
# Install the benchmark's peers into an environment of their own. llama.cpp is compiled for this CPU,
# which needs a C++ compiler: a prebuilt one is slower, and would flatter us.
set -eu
"${PYTHON:-python3}" -m venv "$1"
bin=$(cd "$1/bin" && pwd)
export PATH="$bin:$PATH"
pip install --quiet --editable '.[dev,mlx,transformers]' torch==2.13.0 matplotlib cmake sentencepiece

sh tests/support/build_llama_server.sh "$bin"
# The same llama.cpp again, as a library.
CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" pip install --quiet "$bin"/llama_cpp_python-*.tar.gz

micromamba create --yes --quiet --prefix "$bin/../seaweed" --channel conda-forge seaweedfs
ln -sf "$bin/../seaweed/bin/weed" "$bin"
micromamba create --yes --quiet --prefix "$bin/../ollama" --channel conda-forge 'ollama=*=cpu*'
ln -sf "$bin/../ollama/bin/ollama" "$bin"
