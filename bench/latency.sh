#!/usr/bin/env bash
# Measures how long jobs wait, at a set rate and at full speed, and prints Markdown.
#
#   bench/latency.sh [SCRATCH_DIR]      ROUNDS (3) sets the length.
set -euo pipefail
# shellcheck source=bench/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"
need_redis
need_valkey
build
use_scratch "${1:-}"

oldest_segment() { find "$scratch/server/millpond-data/journal" -name '*.seg' -printf '%f\n' | sort | sed -n 1p; }

# A million messages stay, and a million and a half are purged as the run begins. So the compactor has to copy the million.
while_compacting() {
    local oldest
    start_fresh "millpond-stomp durable" stomp
    drive --queue stays --mode fill --producers 4 --window 256 --count 1000000 >/dev/null
    drive --queue goes --mode fill --producers 4 --window 256 --count 1500000 >/dev/null
    oldest=$(oldest_segment)
    (sleep 1 && port=$((port + 1)) post goes/purge '{"all":true}' >/dev/null) &
    run_load "millpond, STOMP, while it compacts" paced --seconds 10
    wait $!
    [[ $(oldest_segment) != "$oldest" ]] || { echo "nothing was compacted" >&2 && return 1; }
}

for _ in $rounds; do
    start_fresh "redis durable" redis
    run_load "Redis streams, always" paced --seconds 10
    while_compacting
    start_fresh "millpond-stomp durable" stomp
    run_load "millpond, STOMP" paced --seconds 10
    start_fresh "valkey durable" redis
    run_load "Valkey streams, always" paced --seconds 10
done >"$scratch/paced.json"
# shellcheck disable=SC2016 # These are jq's variables.
tabulate '
    (named("Redis streams, always") | median(.e2e_us.p99)) as $redis
    | table(["10,000 jobs a second: µs from send to receive", "median", "99th percentile", "to Redis'\''s", "worst"];
        each(.name) as $name | named($name) | median(.e2e_us.p99) as $high
        | [$name, (median(.e2e_us.p50), $high | grouped), ($high / $redis | places(2)), (median(.e2e_us.max) | grouped)])
' <"$scratch/paced.json"
echo

for _ in $rounds; do
    start_fresh "millpond-stomp durable" stomp
    run_load "millpond, STOMP" pipelined --seconds 60
done | tabulate '
    table(["pipelined for 60 s", "jobs a second", "median wait, ms", "in the first tenth", "in the last tenth"];
        [.[0].name, (rate | grouped), (median(.e2e_us.p50), median(.first_tenth_us.p50), median(.last_tenth_us.p50) | . / 1000 | places(1))])'
