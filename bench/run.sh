#!/usr/bin/env bash
# Installs the peers, runs them and millpond in turn, and writes the tables and the chart of docs/performance.md.
#
#   bench/run.sh [SCRATCH_DIR]
#
# SCRATCH_DIR (default bench/target/scratch) has to be on the disk that you want to measure, with 20 GB free.
# It takes 35 minutes. RUN_SECONDS (60) is the length of the long runs, and the others take a sixth of it.
# PARTS repeats only some of: loads latency backlog shapes process. Linux only; close everything else first.
set -euo pipefail
# shellcheck source=bench/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"

if [[ -z ${MILLPOND_BENCH_ISOLATED:-} ]]; then
    for peer in redis-server rabbitmq-server nats-server beanstalkd; do need $peer $peer; done
    need_pgmq
    build
    cargo build --quiet --release --manifest-path "$bench/Cargo.toml" --package broker-rates
    [[ -x $TLQ ]] || cargo install --quiet tlq --version 0.4.0 --root "$bench/target/peers"
    # TLQ listens on every interface, so everything runs in a network that has only loopback.
    isolate=(unshare --net)
    ((EUID == 0)) || isolate+=(--map-current-user --keep-caps)
    MILLPOND_BENCH_ISOLATED=1 exec "${isolate[@]}" "$0" "$@"
fi
ip link set lo up
use_scratch "${1:-}"
results=$bench/target/results
long=${RUN_SECONDS:-60}
short=$((long / 6 > 0 ? long / 6 : 1))

declare -A loads=(
    [single]="--producers 1 --consumers 1 --window 1 --prefetch 64"
    [crowd]="--producers 64 --consumers 16 --window 1 --prefetch 16"
    [pipelined]="--producers 4 --consumers 4 --window 256"
    [paced]="--producers 4 --consumers 4 --window 256 --rate 10000"
    [large]="--producers 4 --consumers 4 --window 16 --size 65536"
)

# The servers to measure, one on each line. The fields are its kind, the seconds of each run, its name in the tables,
# its name and mode for peers.sh, and qload's arguments. A peer's kind is `syncing` if it syncs before it confirms, and
# otherwise `lax`.
servers="\
sync|$long|millpond, STOMP, sync|millpond-stomp durable|stomp
syncing|$long|Redis streams, appendfsync always|redis durable|redis
native|$long|millpond, native API, sync|millpond durable|millpond
lax|$long|Redis streams, appendfsync everysec|redis fast|redis
flush|$long|millpond, STOMP, flush|millpond-stomp flush|stomp
nothing|$short|a server that does nothing, STOMP|nothing fast|stomp
nothing-native|$short|a server that does nothing, native API|nothing fast|millpond
lax|$short|TLQ, memory only|tlq fast|tlq
tlq|$short|millpond, TLQ's routes, sync|millpond durable|tlq
tlq-memory|$short|millpond, TLQ's routes, --memory|millpond fast|tlq
syncing|$short|beanstalkd, fsync always|beanstalkd durable|beanstalkd
lax|$short|beanstalkd, fsync every 50 ms|beanstalkd fast|beanstalkd
syncing|$short|RabbitMQ, STOMP, persistent|rabbitmq durable|stomp
lax|$short|RabbitMQ, STOMP, transient|rabbitmq fast|stomp --transient
lax|$short|NATS JetStream, fsync every 2 min|nats fast|nats
syncing|$short|pgmq, synchronous_commit on|postgres durable|pgmq"

# start_fresh SERVER PROTOCOL: stops the last server, and starts and warms this one with no data.
start_fresh() {
    local how
    "$bench/peers.sh" stop "$scratch/server"
    rm -rf "$scratch/server"
    sync
    read -ra how <<<"$1"
    read -ra protocol <<<"$2"
    "$bench/peers.sh" start "${how[@]}" "$port" "$scratch/server" >/dev/null
    if [[ $2 == pgmq ]]; then
        until pg_isready --quiet -h 127.0.0.1 -p "$port"; do sleep 0.1; done
        psql -q -h 127.0.0.1 -p "$port" -U postgres -f "$PGMQ/pgmq/sql/pgmq.sql" >/dev/null
    fi
    drive --queue warm --wait 30 --producers 8 --consumers 4 --window 16 --seconds 1 >/dev/null
}

drive() { "$QLOAD" "${protocol[@]}" --port "$port" --timeout 600 "$@"; }

# label KIND NAME LOAD: adds these three fields to the line of JSON on standard input.
label() { jq -c --arg kind "$1" --arg name "$2" --arg load "$3" '. + {$kind, $name, $load}'; }

# measure KIND NAME LOAD SECONDS [OPTION]...: runs one load on the current server, and prints the labelled result.
measure() {
    local options
    echo "$2: $3" >&2
    read -ra options <<<"${loads[$3]}"
    drive --queue "$3" "${options[@]}" --seconds "$4" --server-pid "$(pid)" "${@:5}" | label "$1" "$2" "$3"
}

part_loads() {
    local kind seconds name server qload_args load
    while IFS='|' read -r kind seconds name server qload_args; do
        start_fresh "$server" "$qload_args"
        for load in single crowd pipelined; do
            measure "$kind" "$name" $load "$([[ $kind != native || $load == pipelined ]] && echo "$seconds" || echo "$short")"
        done
    done <<<"$servers"
}

oldest_segment() { find "$scratch/server/millpond-data/journal" -name '*.seg' -printf '%f\n' | sort | sed -n 1p; }

latency_round() {
    local kind name server qload_args oldest
    grep -E '^sync' <<<"$servers" | while IFS='|' read -r kind _ name server qload_args; do
        start_fresh "$server" "$qload_args"
        measure "$kind" "$name" paced "$short"
    done

    # Force a compaction: a million messages stay, and a million and a half are purged as the run begins. The compactor
    # then has to copy the million.
    start_fresh "millpond-stomp durable" stomp
    drive --queue stays --mode fill --producers 4 --window 256 --count 1000000 >/dev/null
    drive --queue goes --mode fill --producers 4 --window 256 --count 1500000 >/dev/null
    oldest=$(oldest_segment)
    (sleep 1 && port=$((port + 1)) post goes/purge '{"all":true}' >/dev/null) &
    measure compacting "millpond, STOMP, sync, while it compacts" paced "$short"
    wait $!
    [[ $(oldest_segment) != "$oldest" ]] || { echo "nothing was compacted" >&2 && return 1; }
}

# One stall of the disk can decide a run's 99th percentile, so report each server's median run of three.
part_latency() {
    for _ in 1 2 3; do latency_round; done | jq -cs 'group_by(.name)[] | sort_by(.e2e_us.p99)[1]'
}

part_backlog() {
    local count=10000000 began receipt
    start_fresh "millpond durable" millpond
    measure empty "an empty queue" pipelined "$long" --priorities 10
    start_fresh "millpond durable" millpond
    drive --queue pipelined --mode fill --producers 4 --window 256 --count $count --priorities 10 --delay-every 2 >/dev/null
    print_memory filled $count
    "$bench/peers.sh" crash "$scratch/server"
    began=$(date +%s%N)
    start
    receipt=$(post pipelined/receive '{}' | jq -e '.messages[0].receipt')
    echo "{\"kind\":\"restart\",\"ms\":$((($(date +%s%N) - began) / 1000000))}"
    post pipelined/release "{\"receipts\":[$receipt]}" >/dev/null
    measure backlog "ten million waiting" pipelined "$long" --priorities 10 --backlog $count
    print_memory churned $count
}

print_memory() { echo "{\"kind\":\"$1\",\"bytes_each\":$(($(anonymous_mib) * 10485760 / $2))e-1}"; }

# bare KIND BYTES: measures plain writes and syncs of BYTES at a time, with no queue.
bare() { "$bench/target/release/broker-rates" "$scratch" "$short" "$2" | label "$1" "" ""; }

part_shapes() {
    start_fresh "millpond-stomp durable" stomp
    measure large "64 KiB bodies" large "$short"
    bare bare-large $((64 * 65536))
    measure one-stomp "one queue" crowd "$short"
    drive --queue crowd --queues 10000 --producers 4 --consumers 16 --window 256 --count 20000 >/dev/null
    measure many-stomp "10,000 queues" crowd "$short" --queues 10000
    start_fresh "millpond durable" millpond
    # A batch goes to one queue, so only a long run comes to each several times.
    measure one "one queue" pipelined "$long"
    measure many "10,000 queues" pipelined "$long" --queues 10000
}

part_process() {
    local run
    "$bench/peers.sh" stop "$scratch/server"
    run=$("$bench/target/release/broker-rates" "$scratch" "$short")
    label process "" "" <<<"$run"
    bare bare-batch "$(jq '.bytes_per_job * 256' <<<"$run")"
    bare bare-sync "$(jq .bytes_per_sync <<<"$run")"
}

parts="loads latency backlog shapes process"
mkdir -p "$results"
for part in ${PARTS:-$parts}; do
    "part_$part" >"$scratch/part.json"
    mv "$scratch/part.json" "$results/$part.json"
done
for part in $parts; do
    [[ -s $results/$part.json ]] && continue
    echo "the figures are in $results; the page is unchanged, since it also needs a run with PARTS=$part" >&2
    exit 1
done
page=$bench/../docs/performance.md
jq -rs --from-file "$bench/chart.jq" "$results/loads.json" >"${page%.md}.svg"
jq -js --rawfile page "$page" --from-file "$bench/tables.jq" "$results"/*.json >"$scratch/page"
cp "$scratch/page" "$page"
echo "see docs/performance.md" >&2
