#!/usr/bin/env bash
# Measures the server's CPU time per job with no users, and with a password and a queue glob to check. Prints Markdown.
#
#   bench/logins.sh [SCRATCH_DIR]
#
# ROUNDS (3) and RUN_SECONDS (2) set the length.
set -euo pipefail
# shellcheck source=bench/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"
build
use_scratch "${1:-}"
touch "$scratch/open.toml"
echo secret | "$MILLPOND" user add ada --role worker --queues 'q*' --config "$scratch/users.toml" 2>/dev/null
declare -A names=([millpond]="native API" [stomp]=STOMP)
declare -A logins=([open]="" [users]="--login|ada:secret|--auth|Basic $(printf ada:secret | base64)")

# measure SERVER PROTOCOL LOAD CONFIG: runs one load on a new server, and prints its CPU time per job as JSON.
measure() {
    local login flags
    IFS='|' read -ra login <<<"${logins[$4]}"
    read -ra flags <<<"${loads[$3]}"
    rm -rf "$scratch/server"
    MILLPOND_CONFIG=$scratch/$4.toml "$bench/peers.sh" start "$1" durable "$port" "$scratch/server" >/dev/null
    "$QLOAD" "$2" --port "$port" "${login[@]}" "${flags[@]}" --wait 30 --seconds 0.3 >/dev/null
    "$QLOAD" "$2" --port "$port" "${login[@]}" "${flags[@]}" --seconds "$seconds" --server-pid "$(pid)" |
        jq -c --arg row "${names[$2]}, $3" --arg config "$4" '{$row, $config, cpu: .server_cpu_us_per_msg}'
    "$bench/peers.sh" stop "$scratch/server"
}

for _ in $rounds; do
    for load in crowd pipelined; do
        for config in open users; do measure millpond millpond $load $config; done
        for config in open users; do measure millpond-stomp stomp $load $config; done
    done
done >"$scratch/runs.json"
# shellcheck disable=SC2016 # These are jq's variables.
tabulate '
    table(["the server'\''s µs of CPU a job", "no users", "with a login", "ratio"];
        each(.row) as $row | map(select(.row == $row)) | [("open", "users") as $config | map(select(.config == $config)) | median(.cpu)]
        | [$row, (.[] | places(1)), (.[1] / .[0] | places(2))])
' <"$scratch/runs.json"
