#!/usr/bin/env bash
# Runs millpond beside Redis, RabbitMQ and TLQ, and prints whole jobs a second as Markdown.
#
#   bench/run.sh [SCRATCH_DIR]
#
# SCRATCH_DIR (default bench/target/scratch) has to be on the disk that you want to measure.
# RUN_SECONDS (2) and ROUNDS (5) set the length. Linux only; close everything else first.
set -euo pipefail
# shellcheck source=bench/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"

if [[ -z ${MILLPOND_BENCH_ISOLATED:-} ]]; then
    need redis-server redis-server
    need rabbitmq-server rabbitmq-server
    build
    [[ -x $TLQ ]] || cargo install --quiet tlq --version 0.4.0 --root "$bench/target/peers"
    # TLQ listens on every interface, so everything runs in a network that has only loopback.
    isolate=(unshare --net)
    ((EUID == 0)) || isolate+=(--map-root-user)
    MILLPOND_BENCH_ISOLATED=1 exec "${isolate[@]}" "$0" "$@"
fi
ip link set lo up
use_scratch "${1:-}"

declare -A loads=(
    [single]="--producers 1 --consumers 1 --window 1 --prefetch 64"
    [crowd]="--producers 64 --consumers 16 --window 1 --prefetch 16"
    [pipelined]="--producers 4 --consumers 4 --window 256"
)

# measure LABEL SERVER MODE PROTOCOL: one line of JSON for each load, on a fresh server.
measure() {
    local label=$1 server=$2 mode=$3 protocol=$4 load flags
    rm -rf "$scratch/server"
    "$bench/peers.sh" start "$server" "$mode" "$port" "$scratch/server" >/dev/null
    "$QLOAD" "$protocol" --port "$port" --queue warm --wait 30 \
        --producers 8 --consumers 4 --window 16 --seconds 1 >/dev/null
    for load in single crowd pipelined; do
        read -ra flags <<<"${loads[$load]}"
        "$QLOAD" "$protocol" --port "$port" --queue "$load" "${flags[@]}" \
            --seconds "${RUN_SECONDS:-2}" --server-pid "$(<"$scratch/server/pid")" |
            jq -c --arg server "$label" --arg load "$load" '. + {$server, $load}'
    done
    "$bench/peers.sh" stop "$scratch/server"
}

# The servers take turns within each round, so that a slow minute slows them all.
for ((round = 1; round <= ${ROUNDS:-5}; round++)); do
    echo "round $round" >&2
    measure "millpond, native API, sync" millpond durable millpond
    measure "millpond, STOMP, sync" millpond-stomp durable stomp
    measure "Redis streams, appendfsync always" redis durable redis
    measure "RabbitMQ, STOMP, persistent" rabbitmq durable stomp
    measure "millpond, TLQ's routes, sync" millpond durable tlq
    measure "millpond, TLQ's routes, --memory" millpond fast tlq
    measure "TLQ, memory only" tlq fast tlq
done >"$scratch/runs.json"

jq -rs '
    . as $runs
    | def median($server; $load):
        [$runs[] | select(.server == $server and .load == $load)]
        | sort_by(.msgs_per_sec) | .[length / 2 | floor];
      def ratio($server; $peer; $load; $target):
        (median($server; $load).msgs_per_sec / median($peer; $load).msgs_per_sec * 100 | round / 100)
        | "| \($server) | \($peer) | \($load) | \(.) | \($target) |";
      "| jobs a second (server µs a job) | single | crowd | pipelined |", "|---|---|---|---|",
      ($runs[:21][] | select(.load == "single") | .server as $server
        | ["single", "crowd", "pipelined" | median($server; .)
            | "\(.msgs_per_sec) (\(.server_cpu_us_per_msg))"]
        | "| \($server) | \(join(" | ")) |"),
      "", "| server | against | load | ratio | target |", "|---|---|---|---|---|",
      ratio("millpond, native API, sync"; "Redis streams, appendfsync always"; "pipelined"; 3),
      (["single", 1.5], ["crowd", 1.3], ["pipelined", 3]
        | ratio("millpond, STOMP, sync"; "Redis streams, appendfsync always"; .[0]; .[1])),
      ("crowd", "pipelined" | ratio("millpond, STOMP, sync"; "RabbitMQ, STOMP, persistent"; .; 10)),
      ratio("millpond, TLQ\u0027s routes, sync"; "TLQ, memory only"; "crowd"; 0.8),
      ratio("millpond, TLQ\u0027s routes, --memory"; "TLQ, memory only"; "crowd"; 1)
' "$scratch/runs.json"
