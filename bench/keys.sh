#!/usr/bin/env bash
# Measures what keys cost, beside the same loads without them, and prints Markdown.
#
#   bench/keys.sh [SCRATCH_DIR]      ROUNDS (3) sets the length. Linux only.
set -euo pipefail
# shellcheck source=bench/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"
build
use_scratch "${1:-}"

batches=(--producers 4 --consumers 4 --window 256)
million=("${batches[@]}" --count 1000000)
measure() { load "${@:3}" | jq -c --arg row "$1" --arg column "$2" '. + {$row, $column}'; }

# compare COLUMN [FLAG...]: measures a steady flow, a fill and a drain on a new server. The flags go to qload.
compare() {
    rm -rf "$scratch/server"
    start
    measure pipelined "$1" --queue flow "${batches[@]}" --seconds 2 "${@:2}"
    measure "sending a backlog of a million" "$1" --queue backlog --mode fill "${million[@]}" "${@:2}"
    measure "draining it" "$1" --queue backlog --mode drain "${million[@]}"
    "$bench/peers.sh" stop "$scratch/server"
}

# Measures one job at a time through an empty queue, and through one where a million jobs are held behind another key.
pass_a_backlog() {
    rm -rf "$scratch/server"
    start
    load --queue stuck --mode fill "${million[@]}" --keys 1 >/dev/null
    post stuck/receive '{"lease":"none"}' >/dev/null
    measure passing plain --queue empty --keys 2 --seconds 1
    measure passing keys --queue stuck --keys 2 --seconds 1
    "$bench/peers.sh" stop "$scratch/server"
}

for _ in $rounds; do
    compare plain
    compare keys --keys 100000
    pass_a_backlog
done >"$scratch/runs.json"

# shellcheck disable=SC2016 # These are jq's variables.
tabulate '
    def rates($row): map(select(.row == $row)) | [("plain", "keys") as $column | map(select(.column == $column)) | rate];
    table(["jobs a second", "without keys", "with 100,000 keys", "ratio"];
        (each(.row) | select(. != "passing")) as $row | rates($row) | [$row, (.[] | grouped), (.[1] / .[0] | places(2))]),
    "",
    "While a million wait behind one key, jobs of other keys run, one at a time, at \(rates("passing") | .[1] / .[0] | places(2)) of their rate on an empty queue."
' <"$scratch/runs.json"
