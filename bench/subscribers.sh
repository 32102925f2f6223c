#!/usr/bin/env bash
# Measures the memory and CPU time for 10,000 idle STOMP subscribers, each with its own connection. Prints Markdown.
#
#   bench/subscribers.sh [SCRATCH_DIR]
set -euo pipefail
# shellcheck source=bench/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"
build
use_scratch "${1:-}"
ulimit -n "$(ulimit -Hn)"

cpu_ms() { awk -v ticks="$(getconf CLK_TCK)" '{ print ($14 + $15) * 1000 / ticks }' "/proc/$(pid)/stat"; }

# measure LABEL DESTINATION [HEART_BEAT]: an N in the destination stands for the subscriber's number.
measure() (
    "$bench/peers.sh" start millpond-stomp durable "$port" "$scratch/server" >/dev/null
    for ((n = 0; n < 10000; n++)); do
        exec {socket}<>"/dev/tcp/127.0.0.1/$port"
        printf 'CONNECT\naccept-version:1.2\nheart-beat:%s\n\n\0' "${3:-0,0}" >&"$socket"
        printf 'SUBSCRIBE\nid:0\nack:client\nreceipt:0\ndestination:%s\n\n\0' "${2/N/$n}" >&"$socket"
        sockets+=("$socket")
    done
    # Read the answers only after all frames are sent. bash writes a line at a time, so each answer would otherwise wait
    # for a delayed TCP ack.
    for socket in "${sockets[@]}"; do
        read -rd '' _ <&"$socket"
        read -rd '' answer <&"$socket"
        [[ $answer == *RECEIPT* ]] || { echo "$answer" >&2 && exit 1; }
    done
    sleep 2
    before=$(cpu_ms)
    sleep 10
    used=$(($(cpu_ms) - before))
    resident=$(awk '/^VmRSS/ { printf "%.0f", $2 / 1024 }' "/proc/$(pid)/status")
    echo "| $1 | $resident | $used |"
    "$bench/peers.sh" stop "$scratch/server"
    rm -rf "$scratch/server"
)

echo "| 10,000 idle subscribers | resident MiB | ms of CPU in 10 s |"
echo "|---|---|---|"
measure "on one queue" /queue/jobs
measure "on a queue each" /queue/jobs-N
measure "on one topic" /topic/events
measure "on one queue, asking for a heart-beat every 10 s" /queue/jobs 0,10000
