#!/usr/bin/env bash
# Measures what it costs to keep finished jobs, to tie jobs together and to wait for them, and prints Markdown.
#
#   bench/jobs.sh [SCRATCH_DIR]      ROUNDS (9) sets the length, and ENGINE=postgres uses a private cluster. Linux only.
set -euo pipefail
# shellcheck source=bench/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"
build
cargo build --quiet --release --manifest-path "$bench/Cargo.toml" --package job-costs
use_scratch "${1:-}"

declare -A loads=(
    [single]="--producers 1 --consumers 1 --window 1 --prefetch 64"
    [crowd]="--producers 64 --consumers 16 --window 1 --prefetch 16"
    [pipelined]="--producers 4 --consumers 4 --window 256"
)

place=$scratch/costs rounds_of_costs=5 seconds=1
if [[ ${ENGINE:-} == postgres ]]; then
    postgres=$bench/../scripts/postgres cluster=$(mktemp -d)
    "$postgres" install
    exec 3> >("$postgres" keep "$cluster")
    "$postgres" create "$cluster" $((port + 2)) 3>&-
    place=postgres://app@127.0.0.1:$((port + 2))/app rounds_of_costs=1 seconds=2
    export MILLPOND_POSTGRES=$place
fi

clear_data() {
    rm -rf "$scratch/server"
    [[ -z ${cluster:-} ]] || "$postgres" psql "$place" -c 'set client_min_messages = error' -c 'drop schema if exists millpond cascade'
}

# measure LOAD COLUMN KEEP_LAST [FLAG...]: runs a load over STOMP on a new server. The flags go to qload.
measure() {
    clear_data
    "$bench/peers.sh" start millpond-stomp durable "$port" "$scratch/server" >/dev/null 3>&-
    "$MILLPOND" queue set jobs --keep-last "$3" --url "http://localhost:$((port + 1))" >/dev/null
    # shellcheck disable=SC2086 # A load is several flags.
    "$QLOAD" stomp --port "$port" --queue jobs --seconds "$seconds" ${loads[$1]} "${@:4}" |
        jq -c --arg load "$1" --arg column "$2" '. + {$load, $column}'
    "$bench/peers.sh" stop "$scratch/server"
}

for ((round = 1; round <= ${ROUNDS:-9}; round++)); do
    for load in "${!loads[@]}"; do
        measure "$load" unkept 0
        measure "$load" default 1000
        measure "$load" members 1000 --header bundle:all
    done
done >"$scratch/runs.json"

jq -rs '
    def median($column): map(select(.column == $column).msgs_per_sec) | sort | .[length / 2 | floor];
    def ratio(at): "\(.[at]) (\(.[at] / .[at - 1] * 100 | round / 100))";
    "| jobs a second (ratio to the column before) | keep_last 0 | the default | as members |", "|---|---|---|---|",
    (group_by(.load)[] | [.[0].load, median("unkept"), median("default"), median("members")]
        | "| \(.[0]) | \(.[1]) | \(ratio(2)) | \(ratio(3)) |"), ""
' "$scratch/runs.json"
clear_data
"$bench/target/release/job-costs" "$place" "$rounds_of_costs"
