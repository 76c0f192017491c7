#!/usr/bin/env bash
# The GPU check for a machine that has Python 3.12, torch and transformers 5, and no network.
#
#   benchmarks/offline.sh pack             with a network: put wheels into .gpu-bundle/
#   benchmarks/offline.sh check [ARG ...]  there: install them beside it, and run gpu_check.py
#   benchmarks/offline.sh python [ARG ...] there: run anything else with them
#
# $PYTHON is the interpreter. Its own packages are not changed.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
bundle=$PWD/.gpu-bundle
site=${TMPDIR:-/tmp}/lightron-site-$UID

# What Lightron, its GPU tests and the races need beyond those two. Token ids need no `datasets`.
wheels=(
    transformers huggingface-hub httpx2 httpcore2 truststore anyio idna typing-extensions
    pydantic pydantic-core annotated-types typing-inspection pluggy typer click psutil
    chardet pyzstd backports.zstd tenacity
    peft accelerate pytest pytest-xdist execnet iniconfig
)

pack() {
    rm -rf "$bundle"
    "$python" -m pip download -q --no-deps --only-binary=:all: -d "$bundle" \
        --python-version 3.12 --platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64 \
        -c <("$python" -m pip list --format freeze) "${wheels[@]}"
    "$python" -m pip wheel -q --no-deps -w "$bundle" .
    rm -rf build lightron.egg-info
    bytes=$(cat "$bundle"/*.whl | wc -c)
    echo "$bundle has $((bytes / 1000000)) MB"
    ((bytes < 25000000)) || { echo "That is over the limit of 25 MB." >&2; exit 1; }
}

install() {
    local packed
    packed=$(cat "$bundle"/*.whl | cksum)
    if [[ ! -f $site/packed || $(<"$site/packed") != "$packed" ]]; then
        rm -rf "$site"
        "$python" -m pip install -q --no-index --no-deps --no-compile --target "$site" "$bundle"/*.whl
        echo "$packed" >"$site/packed"
    fi
    # The wheel gives the entry points. The code is the checkout's, so a fix needs no new bundle.
    rm -rf "$site/lightron_core" "$site/lightron_plugins"
    ln -s "$PWD/lightron_core" "$site/lightron_core"
    ln -s "$PWD/plugins" "$site/lightron_plugins"
    export PYTHONPATH=$site HF_HUB_OFFLINE=1 USE_HUB_KERNELS=0
}

case ${1:-} in
pack) pack ;;
check) install; exec "$python" benchmarks/gpu_check.py "${@:2}" ;;
python) install; exec "$python" "${@:2}" ;;
*) sed -n '2,8s/^# \?//p' benchmarks/offline.sh >&2 && exit 2 ;;
esac
