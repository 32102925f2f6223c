#!/usr/bin/env bash
# Runs the three loads on millpond, the relay and the peers in turn, and prints Markdown.
#
#   bench/loads.sh [SCRATCH_DIR]      ROUNDS (3) and RUN_SECONDS (2) set the length, and CHART names an SVG file to write.
set -euo pipefail
# shellcheck source=bench/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"

if [[ -z ${MILLPOND_BENCH_ISOLATED:-} ]]; then
    for peer in rabbitmq-server nats-server beanstalkd; do need $peer $peer; done
    need_redis
    need_valkey
    need_pgmq
    build
    build_tool relay
    [[ -x $TLQ ]] || cargo install --quiet tlq --version 0.4.0 --root "$bench/target/peers"
    # TLQ listens on every interface, so everything runs in a network that has only loopback.
    isolate=(unshare --net)
    ((EUID == 0)) || isolate+=(--map-current-user --keep-caps)
    MILLPOND_BENCH_ISOLATED=1 exec "${isolate[@]}" "$0" "$@"
fi
ip link set lo up
use_scratch "${1:-}"

redis="Redis $(version_of "$REDIS") streams" valkey="Valkey $(version_of "$VALKEY") streams"
# The servers to measure, one on each line. The fields are its kind in the chart, its name in the table, and the
# arguments of start_fresh. A peer's kind is `syncing` if it syncs before it confirms, and otherwise `lax`.
servers="\
limit|the relay|relay durable|stomp
sync|millpond, STOMP|millpond-stomp durable|stomp
sync|millpond, native API|millpond durable|millpond
lax|$redis, everysec|redis fast|redis
syncing|$redis, always|redis durable|redis
lax|$valkey, everysec|valkey fast|redis
syncing|$valkey, always|valkey durable|redis
flush|millpond, STOMP, flush|millpond-stomp flush|stomp
tlq|millpond, TLQ's routes|millpond durable|tlq
lax|TLQ 0.4, memory only|tlq fast|tlq
syncing|beanstalkd $(version_of beanstalkd -v), fsync always|beanstalkd durable|beanstalkd
syncing|RabbitMQ, STOMP, persistent|rabbitmq durable|stomp
lax|NATS $(version_of nats-server) JetStream|nats fast|nats
syncing|pgmq|postgres durable|pgmq"

for _ in $rounds; do
    while IFS='|' read -r kind name server qload_args; do
        start_fresh "$server" "$qload_args"
        for load in single crowd pipelined; do run_load "$name" $load; done | jq -c --arg kind "$kind" '. + {$kind}'
    done <<<"$servers"
done >"$scratch/runs.json"

[[ -z ${CHART:-} ]] || jq -rs -L "$bench" --from-file "$bench/chart.jq" "$scratch/runs.json" >"$CHART"
# shellcheck disable=SC2016 # These are jq's variables.
tabulate '
    def loads($name): named($name) | ("single", "crowd", "pipelined") as $load | map(select(.load == $load));
    # PostgreSQL has a process for each client, so the CPU time of its first says nothing.
    def cell: (rate | grouped) + if .[0].proto == "pgmq" then "" else " (\(median(.server_cpu_us_per_msg) | places(1)))" end;
    table(["jobs a second (the server'\''s µs of CPU a job)", "syncs first", "single", "crowd", "pipelined"];
        each(.name) as $name
        | [$name, if named($name)[0].kind | IN("lax", "flush") then "no" else "yes" end, (loads($name) | cell)]),
    "",
    table(["ratio of the rates", "single", "crowd", "pipelined"];
        ("millpond, STOMP", "millpond, native API") as $ours
        | (each(.name) | select(test("^(the relay|Redis)"))) as $other
        | [[loads($ours) | rate], [loads($other) | rate]]
        | ["\($ours), to \($other)", (transpose[] | .[0] / .[1] | places(2))])
' <"$scratch/runs.json"
