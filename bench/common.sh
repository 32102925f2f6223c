# Variables and functions that the benchmark scripts share.
# shellcheck shell=bash

bench=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
export port=${PORT:-17100}
export MILLPOND=$bench/../target/dist/millpond
export QLOAD=$bench/target/release/qload
export TLQ=$bench/target/peers/bin/tlq
export PGMQ=$bench/target/peers/pgmq

# shellcheck source=scripts/need.sh
source "$bench/../scripts/need.sh"

build() {
    need jq jq
    need ss iproute2
    cargo build --quiet --profile dist --manifest-path "$bench/../Cargo.toml"
    cargo build --quiet --release --manifest-path "$bench/Cargo.toml" --package qload
}

need_pgmq() {
    "$bench/../scripts/postgres" install
    need pip python3-pip
    [[ -d $PGMQ ]] || pip install --quiet --no-deps --target "$PGMQ" pgmq==1.1.4
}

# use_scratch [DIR]: creates the directory $scratch. On exit, its server is stopped and it is removed.
use_scratch() {
    local parent=${1:-$bench/target/scratch}
    mkdir -p "$parent"
    scratch=$(mktemp -d "$(realpath "$parent")/run.XXXXXX")
    # PostgreSQL may run as another user.
    chmod 755 "$scratch"
    trap '"$bench/peers.sh" stop "$scratch/server"; rm -rf "$scratch"' EXIT
}

# Starts a Redis that keeps nothing on disk, and sets REDIS_URL. It ends with this script, when its end of a pipe closes.
start_redis() {
    export REDIS_URL=redis://127.0.0.1:$((port + 2))
    exec 3> >(redis-server --bind 127.0.0.1 --port $((port + 2)) --dir "$scratch" --save '' >/dev/null & cat; kill $!)
}

# The functions below start, load and inspect a millpond server in $scratch.
start() { "$bench/peers.sh" start millpond durable "$port" "$scratch/server" >/dev/null; }
load() { "$QLOAD" millpond --port "$port" "$@"; }
pid() { cat "$scratch/server/pid"; }
anonymous_mib() { awk '/^RssAnon/ { printf "%.0f", $2 / 1024 }' "/proc/$(pid)/status"; }
post() { curl -sSf "localhost:$port/api/queues/$1" -H 'Content-Type: application/json' -d "${@:2}"; }
