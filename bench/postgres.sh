#!/usr/bin/env bash
# Measures millpond on private clusters with PostgreSQL's default settings, and prints Markdown.
#
#   bench/postgres.sh [PART]...      RUN_SECONDS (2) and ROUNDS (3) set the length. Linux only.
#
#   pgmq      beside pgmq, which takes 10 minutes
#   costs     the CPU time of a job, as backlogs grow and transactions stall, which takes 12
#   stalls    a mixed load on three servers, which takes MINUTES (20)
#
# The clusters are under TMPDIR, which has to be on the disk that you want to measure.
set -euo pipefail
# shellcheck source=bench/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"
postgres=$bench/../scripts/postgres
need_pgmq
build

dir=$(mktemp -d)
exec 3> >("$postgres" keep "$dir")
"$postgres" create "$dir" $((port + 1)) 3>&-
url=postgres://app@127.0.0.1:$((port + 1))/app
body=\"$(printf '%0254d' 0)\"

sql() { "$postgres" psql "$url" --no-align --tuples-only -c 'set client_min_messages = error' -c "$1"; }

# cpu_micros: prints the CPU time that the database and the server have used.
cpu_micros() {
    local postmaster
    postmaster=$(head -1 "$dir/data/postmaster.pid")
    # A process can end before it is read. The postmaster then has its time.
    for pid in "$postmaster" $(pgrep -P "$postmaster") ${server:-}; do cat "/proc/$pid/stat" 2>/dev/null || true; done |
        awk -v ticks="$(getconf CLK_TCK)" '{ sum += $14 + $15 + $16 + $17 } END { printf "%.0f", sum * 1e6 / ticks }'
}

# start_over SYSTEM [KEEP_LAST]: empties the database. Millpond gets a server, which does its maintenance.
start_over() {
    [[ -z ${server:-} ]] || { kill "$server" && wait "$server"; }
    server=
    sql 'drop schema if exists millpond, pgmq cascade'
    if [[ $1 == millpond ]]; then
        "$MILLPOND" migrate --postgres "$url" >/dev/null
        "$MILLPOND" serve --postgres "$url" --http "$port" --stomp off >/dev/null 3>&- &
        server=$!
        "$MILLPOND" queue set jobs --keep-last "${2:-1000}" --url "$url" >/dev/null
        unfinished="select count(*) from millpond.messages where state < 'dead'"
    else
        "$postgres" psql "$url" -f "$PGMQ/pgmq/sql/pgmq.sql" -c "select pgmq.create('jobs')" >/dev/null
        unfinished="select count(*) from pgmq.q_jobs"
    fi
    "$postgres" psql "${url/app@/postgres@}" -c checkpoint
}

# through_sql ROW SYSTEM BATCH CLIENTS SECONDS: runs pgbench, and prints its result. Jobs that were sent and not
# finished do not count.
through_sql() {
    local before report used
    before=$(cpu_micros)
    report=$("$postgres" pgbench --no-vacuum --protocol prepared --jobs 2 --client "$4" --time "$5" \
        --define "body=$body" --file "$bench/pgbench/$2-$3.sql" "$url")
    used=$(($(cpu_micros) - before))
    awk -v batch="$3" -v left="$(sql "$unfinished")" -v used="$used" '
        /actually processed/ { sent = $6 * batch }
        /^tps/ { printf "{\"rate\": %f, \"cpu\": %f}", $3 * batch * (sent - left) / sent, used / (sent - left) }' <<<"$report" |
        label "${2%-archive}" "$1"
}

# beside_pgmq ROW BATCH CLIENTS SECONDS: compares both when they keep finished jobs, and when they do not.
beside_pgmq() {
    local system
    # Whichever runs second could gain or lose by it, so they take turns to go first.
    for system in $( ((round % 2)) && echo pgmq millpond || echo millpond pgmq); do
        start_over "$system" 1000
        through_sql "$1, kept" "${system/pgmq/pgmq-archive}" "${@:2}"
        start_over "$system" 0
        through_sql "$1, deleted" "$system" "${@:2}"
    done
}

through_a_server() {
    local row="the crowd through one server, against pgmq singly from 64 clients" before result
    start_over pgmq
    through_sql "$row" pgmq-archive 1 64 "$seconds"
    start_over millpond
    before=$(cpu_micros)
    # shellcheck disable=SC2086 # A load is several flags.
    result=$(load --wait 10 ${loads[crowd]} --seconds "$seconds")
    jq -c --argjson used $(($(cpu_micros) - before)) '{rate: .msgs_per_sec, cpu: ($used / .received)}' <<<"$result" |
        label millpond "$row"
}

pgmq() {
    # shellcheck disable=SC2016 # These are jq's variables.
    local compare='table(["jobs a second (µs of CPU each)", "millpond", "pgmq", "ratio"];
        each(.load) as $row | map(select(.load == $row)) | [named("millpond", "pgmq") | [median(.rate), median(.cpu)]]
        | [$row, (.[] | "\(.[0] | grouped) (\(.[1] | grouped))"),
            "\(.[0][0] / .[1][0] | places(2)) (\(.[1][1] / .[0][1] | places(2)))"])'
    {
        for round in $rounds; do
            beside_pgmq "SQL, singly, 8 clients" 1 8 "$seconds"
            beside_pgmq "SQL, batches of 100, 4 clients" 100 4 "$seconds"
            through_a_server
            beside_pgmq "for 20 s: singly" 1 8 20
            beside_pgmq "for 20 s: batches of 100" 100 4 20
        done
        start_over pgmq
    } | tabulate "$compare"
}

costs() { "$bench/postgres_costs.py" "$url" "$(head -1 "$dir/data/postmaster.pid")" 3>&-; }

stalls() {
    "$bench/../scripts/set-up" >&2
    (cd "$bench/.." && BINARY=$MILLPOND target/python/bin/python -m tests.faults.stalls "${MINUTES:-20}" 3>&-)
}

(($# > 0)) || set -- pgmq costs stalls
for part; do
    case $part in
    pgmq) pgmq ;;
    costs) costs ;;
    stalls) stalls ;;
    *) echo "$part is not a part; choose from: pgmq costs stalls" >&2 && exit 2 ;;
    esac
    echo
done
