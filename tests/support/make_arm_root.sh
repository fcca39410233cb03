#!/bin/sh
# Unpack Debian's Python for aarch64, and this project's dependencies for it, into the folder $1.
# Nothing is installed on this machine. It needs apt, and runs pip with the Python in $PYTHON.
set -eu
mkdir -p "$1/apt/lists/partial" "$1/apt/archives/partial"
root=$(cd "$1" && pwd)
: >"$root/apt/status"
apt_for_arm() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)" \
        -o Dir::State="$root/apt" -o Dir::State::status="$root/apt/status" -o Dir::Cache="$root/apt" "$@"
}
apt_for_arm update
apt_for_arm install --yes --download-only --no-install-recommends python3 libstdc++6
for package in "$root"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
version=$(basename "$(readlink "$root/usr/bin/python3")" | sed 's/python//')
"${PYTHON:-python3}" -m pip install --quiet --no-compile --only-binary :all: --python-version "$version" \
    $(seq --format='--platform manylinux_2_%g_aarch64' 17 36) --platform manylinux2014_aarch64 \
    --target "$root/wheels" "$(dirname "$0")/../.."
