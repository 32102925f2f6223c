#!/usr/bin/env bash
# Measures a large backlog, many queues, a busy machine, large bodies and a `Broker` in process, and prints Markdown.
#
#   bench/scale.sh [SCRATCH_DIR]      ROUNDS (3) and RUN_SECONDS (2) set the length.
set -euo pipefail
# shellcheck source=bench/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"
build
build_tool broker-rates
use_scratch "${1:-}"
count=10000000

note() { echo "{\"value\":$2}" | label "$1"; }
note_memory() { note "$1" "$(($(anonymous_mib) * 10485760 / count))e-1"; }

# bare NAME BYTES: measures plain writes and syncs of BYTES at a time, with no queue.
bare() { "$bench/target/release/broker-rates" "$scratch" "$seconds" "$2" | label "$1"; }

restart() {
    local began receipt
    "$bench/peers.sh" crash "$scratch/server"
    began=$(date +%s%N)
    start
    receipt=$(post pipelined/receive '{}' | jq -e '.messages[0].receipt')
    note restart "$((($(date +%s%N) - began) / 1000000))e-3"
    post pipelined/release "{\"receipts\":[$receipt]}" >/dev/null
}

# beside_busy_processes COMMAND...: runs the command while each core also has a process that never sleeps.
beside_busy_processes() (
    trap 'jobs -p | xargs kill' EXIT
    for _ in $(seq "$(nproc)"); do (while :; do :; done) & done
    "$@"
)

backlog() {
    local sent=$count run
    start_fresh "millpond durable" millpond
    for _ in $rounds; do run_load empty pipelined --priorities 10; done
    start_fresh "millpond durable" millpond
    drive --queue pipelined --mode fill --producers 4 --window 256 --count $count --priorities 10 --delay-every 2 >/dev/null
    note_memory filled
    for _ in $rounds; do restart; done
    note_memory restarted
    for _ in $rounds; do
        run=$(run_load backlog pipelined --priorities 10 --backlog $sent)
        sent=$((sent + $(jq .sent <<<"$run")))
        echo "$run"
    done
}

shapes() {
    local run
    start_fresh "millpond-stomp durable" stomp
    run_load one-stomp crowd
    beside_busy_processes run_load busy-stomp crowd
    drive --queue crowd --queues 10000 --producers 4 --consumers 16 --window 256 --count 20000 >/dev/null
    run_load many-stomp crowd --queues 10000
    run_load large large
    bare bare-large $((64 * 65536))
    start_fresh "millpond durable" millpond
    # A batch goes to one queue, so only a long run comes to each of them.
    run_load one pipelined --seconds 10
    run_load many pipelined --seconds 10 --queues 10000
    "$bench/peers.sh" stop "$scratch/server"
    run=$("$bench/target/release/broker-rates" "$scratch" "$seconds")
    label process <<<"$run"
    bare bare-batch "$(jq '.bytes_per_job * 256' <<<"$run")"
}

{ backlog; for _ in $rounds; do shapes; done; } >"$scratch/runs.json"
# shellcheck disable=SC2016 # These are jq's variables.
tabulate '
    def compare($what; $unit; $ours; $other; $against):
        [$what, "\($ours | grouped) \($unit)", "\($other | grouped) \($against)", ($ours / $other | places(2))];
    def rates($what; $ours; $other; $against): compare($what; "jobs/s"; named($ours) | rate; named($other) | rate; $against);
    def megabytes($name): named($name) | median(.bytes_per_sec) / 1e6;
    def value($name): named($name) | median(.value);
    table(["", "measured", "compared with", "ratio"];
        rates("ten million waiting: pipelined, native API"; "backlog"; "empty"; "on a queue that starts empty"),
        rates("10,000 queues: pipelined, native API"; "many"; "one"; "on one"),
        rates("10,000 queues: crowd, STOMP"; "many-stomp"; "one-stomp"; "on one"),
        rates("a busy process on each core: crowd, STOMP"; "busy-stomp"; "one-stomp"; "without them"),
        compare("64 KiB bodies, STOMP"; "MB/s"; named("large") | rate * 65536 / 1e6; megabytes("bare-large"); "for bare writes of 4 MiB"),
        compare("`Broker` in process, at \(named("process") | rate | grouped) jobs/s"; "MB/s"; megabytes("process"); megabytes("bare-batch"); "for bare writes of one batch")),
    "",
    table(["with ten million waiting", ""];
        ["seconds from `kill -9` to the first delivery", (value("restart") | places(2))],
        ["the slowest of those restarts", (named("restart") | map(.value) | max | places(2))],
        ["bytes of memory for each job", (value("filled") | grouped)],
        ["bytes of memory for each job, after a restart", (value("restarted") | grouped)]),
    "",
    "In process, a job takes \(named("process") | median(.bytes_per_job) - 256) bytes of journal besides its body."
' <"$scratch/runs.json"
