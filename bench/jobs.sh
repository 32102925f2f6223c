#!/usr/bin/env bash
# Measures what it costs to keep finished jobs, to tie jobs together and to wait for them, and prints Markdown.
#
#   bench/jobs.sh [SCRATCH_DIR]      ROUNDS (3) and RUN_SECONDS (2) set the length, and ENGINE=postgres uses a private cluster.
set -euo pipefail
# shellcheck source=bench/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"
build
build_tool job-costs
use_scratch "${1:-}"

place=$scratch/costs rounds_of_costs=${ROUNDS:-3}
if [[ ${ENGINE:-} == postgres ]]; then
    postgres=$bench/../scripts/postgres cluster=$(mktemp -d)
    "$postgres" install
    exec 3> >("$postgres" keep "$cluster")
    "$postgres" create "$cluster" $((port + 2)) 3>&-
    place=postgres://app@127.0.0.1:$((port + 2))/app rounds_of_costs=1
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

for _ in $rounds; do
    for load in single crowd pipelined; do
        measure "$load" unkept 0
        measure "$load" default 1000
        measure "$load" members 1000 --header bundle:all
    done
done >"$scratch/runs.json"

# shellcheck disable=SC2016 # These are jq's variables.
tabulate '
    def ratio(at): "\(.[at] | grouped) (\(.[at] / .[at - 1] | places(2)))";
    table(["jobs a second (ratio to the column before)", "`keep_last` 0", "the default, 1000", "as members of one bundle"];
        each(.load) as $load | map(select(.load == $load)) | [("unkept", "default", "members") as $column | map(select(.column == $column)) | rate]
        | [$load, (.[0] | grouped), ratio(1), ratio(2)]), ""
' <"$scratch/runs.json"
clear_data
"$bench/target/release/job-costs" "$place" "$rounds_of_costs"
