#!/usr/bin/env bash
# Measures `millpond run` beside xargs and GNU parallel, and prints Markdown. Each runs `true` for 10,000 items.
#
#   bench/shell.sh [SCRATCH_DIR]      ROUNDS (3) sets the length, and JOBS (8) how many run at once.
set -euo pipefail
# shellcheck source=bench/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"
build
need parallel parallel
use_scratch "${1:-}"
export XDG_STATE_HOME=$scratch
seq 10000 >"$scratch/items"

# time_into NAME COMMAND...: runs the command on the items, and adds the seconds that it took to the file NAME.
time_into() {
    local TIMEFORMAT=%R
    { time "${@:2}" <"$scratch/items" 2>&3; } 3>&2 2>>"$scratch/$1"
}

median() { jq --slurp 'sort | .[length / 2 | floor]' "$scratch/$1"; }

echo "| at once | \`millpond run\`, s | \`xargs -P\`, s | millpond's time is | GNU parallel, s | millpond's time is |"
echo '|---|---|---|---|---|---|'
for jobs in ${JOBS:-8}; do
    for _ in $rounds; do
        time_into "ours-$jobs" "$MILLPOND" run -j "$jobs" -- true
        time_into "xargs-$jobs" xargs -P "$jobs" -n 1 true
        time_into "parallel-$jobs" parallel --will-cite -j "$jobs" true
    done
    awk -v jobs="$jobs" -v ours="$(median "ours-$jobs")" -v xargs="$(median "xargs-$jobs")" -v parallel="$(median "parallel-$jobs")" \
        'BEGIN { printf "| %d | %.1f | %.1f | %.2f× | %.1f | %.2f× |\n", jobs, ours, xargs, ours / xargs, parallel, ours / parallel }'
done
echo
echo "With xargs $(version_of xargs) and GNU parallel $(version_of parallel)."
