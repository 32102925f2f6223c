#!/usr/bin/env bash
# Measures the server's CPU time per job with no users, and with a password and a queue glob to check. Prints Markdown.
#
#   bench/logins.sh [SCRATCH_DIR]
#
# RUN_SECONDS (1) and ROUNDS (9) set the length.
set -euo pipefail
# shellcheck source=bench/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"
build
use_scratch "${1:-}"
touch "$scratch/open.toml"
echo secret | "$MILLPOND" user add ada --role worker --queues 'q*' --config "$scratch/users.toml" 2>/dev/null
declare -A logins=([open]="" [users]="--login|ada:secret|--auth|Basic $(printf ada:secret | base64)")
declare -A loads=(
    [crowd]="--producers 64 --consumers 16 --window 1 --prefetch 16"
    [pipelined]="--producers 4 --consumers 4 --window 256"
)

# measure SERVER PROTOCOL LOAD CONFIG: runs one load on a new server, and prints its CPU time per job as JSON.
measure() {
    local login flags
    IFS='|' read -ra login <<<"${logins[$4]}"
    read -ra flags <<<"${loads[$3]}"
    rm -rf "$scratch/server"
    MILLPOND_CONFIG=$scratch/$4.toml "$bench/peers.sh" start "$1" durable "$port" "$scratch/server" >/dev/null
    "$QLOAD" "$2" --port "$port" "${login[@]}" "${flags[@]}" --wait 30 --seconds 0.3 >/dev/null
    "$QLOAD" "$2" --port "$port" "${login[@]}" "${flags[@]}" --seconds "${RUN_SECONDS:-1}" --server-pid "$(pid)" |
        jq -c --arg row "$2, $3" --arg config "$4" '{$row, $config, cpu: .server_cpu_us_per_msg}'
    "$bench/peers.sh" stop "$scratch/server"
}

for ((round = 1; round <= ${ROUNDS:-9}; round++)); do
    for load in crowd pipelined; do
        for config in open users; do measure millpond millpond $load $config; done
        for config in open users; do measure millpond-stomp stomp $load $config; done
    done
done | jq -rs '
    def median($config): map(select(.config == $config).cpu) | sort | .[length / 2 | floor];
    "| server µs a job | no users | with a login | ratio |", "|---|---|---|---|",
    (group_by(.row)[] | [.[0].row, median("open"), median("users"), (median("users") / median("open") * 100 | round / 100)]
        | "| \(map(tostring) | join(" | ")) |")'
