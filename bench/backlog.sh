#!/usr/bin/env bash
# Measures what a backlog costs: memory, restart time, the speed of other work, and idle CPU.
#
#   bench/backlog.sh [SCRATCH_DIR]      COUNT (1000000) sets the number of messages. Linux only.
set -euo pipefail
# shellcheck source=bench/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"
build
use_scratch "${1:-}"
count=${COUNT:-1000000}

cpu_ns() { cat "/proc/$(pid)"/task/*/schedstat | awk '{ sum += $1 } END { printf "%.0f", sum }'; }
timed() { post "$@" -w '\n%{time_total}\n'; }

# The median of five runs of jobs through another queue.
speed() {
    for _ in 1 2 3 4 5; do load --queue other --producers 4 --consumers 4 --window 256 --seconds 1; done |
        jq -s 'map(.msgs_per_sec) | sort | .[2]'
}

# The median time of a send, a receive and an ack on the queue itself. The job jumps the backlog.
round_trip_us() {
    local receipt
    for _ in {1..101}; do
        timed backlog/send '{"body":"x","priority":1}' | tail -1
        timed backlog/receive '{}' >"$scratch/reply"
        receipt=$(head -1 "$scratch/reply" | jq '.messages[0].receipt')
        tail -1 "$scratch/reply"
        timed backlog/ack "{\"receipts\":[$receipt]}" | tail -1
    done | jq -s '[_nwise(3) | add] | sort | .[50] * 1e6 | round'
}

start
echo "empty: $(speed) jobs/s through another queue, $(round_trip_us) µs to send, receive and ack"
"$bench/peers.sh" stop "$scratch/server"
start
load --queue backlog --mode fill --producers 4 --window 256 --count "$count" >/dev/null
echo "after sending $count: $(anonymous_mib) MiB of anonymous memory"

"$bench/peers.sh" crash "$scratch/server"
began=$(date +%s%N)
start
receipt=$(post backlog/receive '{}' | jq -e '.messages[0].receipt')
echo "kill -9 to first delivery: $((($(date +%s%N) - began) / 1000000)) ms, then $(anonymous_mib) MiB"
post backlog/release "{\"receipts\":[$receipt]}" >/dev/null

# Until the threads that helped with the start have ended.
sleep 12
before=$(cpu_ns)
sleep 10
echo "idle: $((($(cpu_ns) - before) / 1000)) µs of CPU in 10 s"
echo "with the backlog: $(speed) jobs/s through another queue, $(round_trip_us) µs to send, receive and ack"
load --queue backlog --mode drain --consumers 4 --prefetch 256 --count "$count" |
    jq -r '"drained and checked \(.acked) at \(.msgs_per_sec) a second"'
