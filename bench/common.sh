# Variables and functions that the benchmark scripts share.
# shellcheck shell=bash

shopt -s inherit_errexit
bench=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
# /tmp is often in memory, where a sync takes no time.
export TMPDIR=${TMPDIR:-/var/tmp}
export port=${PORT:-17100}
export MILLPOND=$bench/../target/dist/millpond
export QLOAD=$bench/target/release/qload
export RELAY=$bench/target/release/relay
export REDIS=$bench/target/peers/redis/bin/redis-server
export VALKEY=$bench/target/peers/valkey/bin/valkey-server
export TLQ=$bench/target/peers/bin/tlq
export PGMQ=$bench/target/peers/pgmq

# shellcheck disable=SC2034 # The scripts that source this file use these.
{
    rounds=$(seq "${ROUNDS:-3}")
    seconds=${RUN_SECONDS:-2}
}
declare -A loads=(
    [single]="--producers 1 --consumers 1 --window 1 --prefetch 64"
    [crowd]="--producers 64 --consumers 16 --window 1 --prefetch 16"
    [pipelined]="--producers 4 --consumers 4 --window 256"
    [paced]="--producers 4 --consumers 4 --window 256 --rate 10000"
    [large]="--producers 4 --consumers 4 --window 16 --size 65536"
)

# shellcheck source=scripts/need.sh
source "$bench/../scripts/need.sh"

build() {
    need jq jq
    need ss iproute2
    cargo build --quiet --profile dist --manifest-path "$bench/../Cargo.toml" --package millpond-cli
    build_tool qload
}

build_tool() { cargo build --quiet --release --manifest-path "$bench/Cargo.toml" --package "$1"; }

# need_from_conda PROGRAM VERSION: installs a peer that distributions have only in older versions, or not at all.
need_from_conda() {
    [[ -x $1 ]] && return
    command -v micromamba >/dev/null || { echo "install micromamba, which fetches ${1##*/} $2 from conda-forge" >&2 && return 1; }
    micromamba create --quiet --yes --prefix "${1%/bin/*}" --channel conda-forge "${1##*/}=$2" >&2
}
need_redis() { need_from_conda "$REDIS" 8; }
need_valkey() { need_from_conda "$VALKEY" 9; }

# version_of PROGRAM: prints the first version number that the program gives for itself.
version_of() { "$1" "${2:---version}" 2>&1 | grep -oE '[0-9]+(\.[0-9]+)+|[0-9]{8}' | sed -n 1p; }

# tabulate PROGRAM: runs a jq program, which can use tables.jq, on the list of the results on standard input.
tabulate() { jq --raw-output --slurp -L "$bench" "include \"tables\"; $1"; }

need_pgmq() {
    "$bench/../scripts/postgres" install
    need pip python3-pip
    [[ -d $PGMQ ]] || pip install --quiet --no-deps --target "$PGMQ" pgmq==1.1.4
}

# use_scratch [DIR]: creates the directory $scratch, in DIR or else in TMPDIR.
# On exit, its server is stopped and it is removed.
use_scratch() {
    local parent=${1:-$TMPDIR}
    mkdir -p "$parent"
    scratch=$(mktemp -d "$(realpath "$parent")/run.XXXXXX")
    # PostgreSQL may run as another user.
    chmod 755 "$scratch"
    trap '"$bench/peers.sh" stop "$scratch/server"; rm -rf "$scratch"' EXIT
}

# Starts a Redis that keeps nothing on disk, and sets REDIS_URL. It ends with this script, when its end of a pipe closes.
start_redis() {
    export REDIS_URL=redis://127.0.0.1:$((port + 2))
    exec 3> >("$REDIS" --bind 127.0.0.1 --port $((port + 2)) --dir "$scratch" --save '' >/dev/null & cat; kill $!)
}

# The functions below start, load and inspect a millpond server in $scratch.
start() { "$bench/peers.sh" start millpond durable "$port" "$scratch/server" >/dev/null; }
load() { "$QLOAD" millpond --port "$port" "$@"; }
pid() { cat "$scratch/server/pid"; }
anonymous_mib() { awk '/^RssAnon/ { printf "%.0f", $2 / 1024 }' "/proc/$(pid)/status"; }
post() { curl -sSf "localhost:$port/api/queues/$1" -H 'Content-Type: application/json' -d "${@:2}"; }

# start_fresh SERVER PROTOCOL: stops the last server, and starts and warms this one with no data. SERVER is a name and a
# mode for peers.sh, and PROTOCOL is qload's first arguments.
start_fresh() {
    local how
    "$bench/peers.sh" stop "$scratch/server"
    rm -rf "$scratch/server"
    sync
    read -ra how <<<"$1"
    read -ra protocol <<<"$2"
    "$bench/peers.sh" start "${how[@]}" "$port" "$scratch/server" >/dev/null
    if [[ $2 == pgmq ]]; then
        until pg_isready --quiet -h 127.0.0.1 -p "$port"; do sleep 0.1; done
        psql -q -h 127.0.0.1 -p "$port" -U postgres -f "$PGMQ/pgmq/sql/pgmq.sql" >/dev/null
    fi
    drive --queue warm --wait 30 --producers 8 --consumers 4 --window 16 --seconds 1 >/dev/null
}

drive() { "$QLOAD" "${protocol[@]}" --port "$port" --timeout 600 "$@"; }

# label NAME [LOAD]: adds these fields to the line of JSON on standard input.
label() { jq -c --arg name "$1" --arg load "${2:-}" '. + {$name, $load}'; }

# run_load NAME LOAD [OPTION]...: runs a load on the server that start_fresh has started, and prints the labelled result.
run_load() {
    local options
    read -ra options <<<"${loads[$2]}"
    drive --queue "$2" "${options[@]}" --seconds "$seconds" --server-pid "$(pid)" "${@:3}" | label "$1" "$2"
}
