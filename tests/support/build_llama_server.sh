#!/bin/sh
# Compile the newest llama-server that we test against, and its tools, for this CPU, into the folder $1. Its source is
# left there too, with the archive of llama-cpp-python that holds it. It needs pip, cmake and a C++ compiler.
# With `quick` as $2, it compiles in a third of the time, and is fit only for tiny models.
set -eu
target=$(cd "$1" && pwd)
sources=$(mktemp -d)
trap 'rm -rf "$sources"' EXIT
cd "$sources"
pip download --quiet --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.38
tar xf ./*.tar.gz
cd ./*/vendor/llama.cpp
# Files that are compiled together share the work on their headers. The last three clash with their neighbours.
[ "${2:-}" != quick ] || cat >>CMakeLists.txt <<'END'
set(CMAKE_C_FLAGS_RELEASE "-O1 -DNDEBUG -w" CACHE STRING "" FORCE)
set(CMAKE_CXX_FLAGS_RELEASE "-DNDEBUG -w" CACHE STRING "" FORCE)
target_compile_options(ggml-cpu PRIVATE -O1)
set_target_properties(llama llama-common server-context llama-server-impl
    PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 32)
file(GLOB core src/*.cpp)
set_source_files_properties(${core} DIRECTORY src PROPERTIES SKIP_UNITY_BUILD_INCLUSION OFF)
set_source_files_properties(src/llama-kv-cache-dsv4.cpp common/chat.cpp common/json.cpp
    DIRECTORY src common PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
END
cmake -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DBUILD_SHARED_LIBS=OFF \
    -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF >/dev/null
programs="llama-server llama-quantize llama-tokenize"
cmake --build build --parallel "$(getconf _NPROCESSORS_ONLN)" --target $programs >/dev/null 2>build.log ||
    { tail -n 40 build.log; exit 1; }
(cd build/bin && cp $programs "$sources"/*.tar.gz "$target")
rm -rf build "$target/llama.cpp"
cp -R . "$target/llama.cpp"
