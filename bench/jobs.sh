#!/usr/bin/env bash
# Measures what it costs to keep finished jobs, to tie jobs together and to wait for them, and prints Markdown.
#
#   bench/jobs.sh [SCRATCH_DIR]      ROUNDS (7) sets the length. Linux only.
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

# measure LOAD KEEP_LAST: runs a load over STOMP on a new server.
measure() {
    rm -rf "$scratch/server"
    "$bench/peers.sh" start millpond-stomp durable "$port" "$scratch/server" >/dev/null
    "$MILLPOND" queue set jobs --keep-last "$2" --url "http://localhost:$((port + 1))" >/dev/null
    # shellcheck disable=SC2086 # A load is several flags.
    "$QLOAD" stomp --port "$port" --queue jobs --seconds 1 ${loads[$1]} |
        jq -c --arg load "$1" --argjson keep_last "$2" '. + {$load, $keep_last}'
    "$bench/peers.sh" stop "$scratch/server"
}

for ((round = 1; round <= ${ROUNDS:-7}; round++)); do
    for load in "${!loads[@]}"; do
        measure "$load" 0
        measure "$load" 1000
    done
done >"$scratch/runs.json"

jq -rs '
    def median($kept): map(select(.keep_last == $kept).msgs_per_sec) | sort | .[length / 2 | floor];
    "| jobs a second | keep_last 0 | keep_last 1000 | ratio |", "|---|---|---|---|",
    (group_by(.load)[] | [.[0].load, median(0), median(1000)]
        | "| \(join(" | ")) | \(.[2] / .[1] * 100 | round / 100) |"), ""
' "$scratch/runs.json"
"$bench/target/release/job-costs" "$scratch/costs"
