#!/usr/bin/env bash
# Runs millpond beside pgmq on one private cluster with PostgreSQL's default settings, and prints Markdown.
#
#   bench/postgres.sh      RUN_SECONDS (2) and ROUNDS (3) set the length. Linux only.
#
# The cluster is under TMPDIR, which has to be on the disk that you want to measure.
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
print_rate() { jq -nc --arg row "$1" --arg column "$2" --argjson rate "$3" '{$row, $column, $rate}'; }

reset_database() {
    sql 'drop schema if exists millpond, pgmq cascade'
    "$MILLPOND" migrate --postgres "$url" >/dev/null
    "$postgres" psql "$url" -f "$PGMQ/pgmq/sql/pgmq.sql" -c "select pgmq.create('jobs')" >/dev/null
    "$postgres" psql "${url/app@/postgres@}" -c checkpoint
}

unfinished_jobs() {
    sql "select (select count(*) from millpond.messages where state < 'dead') + (select count(*) from pgmq.q_jobs)"
}

# rate SYSTEM BATCH CLIENTS LENGTH...: runs pgbench, and prints the jobs per second, not counting jobs that were sent
# and not finished. LENGTH is the pgbench flags that set the length of the run.
rate() {
    local before report
    before=$(unfinished_jobs)
    report=$("$postgres" pgbench --no-vacuum --protocol prepared --jobs 2 --client "$3" "${@:4}" \
        --define "body=$body" --file "$bench/pgbench/$1-$2.sql" "$url")
    awk -v batch="$2" -v left=$(($(unfinished_jobs) - before)) '
        /actually processed/ { jobs = $6 * batch } /^tps/ { printf "%.0f", $3 * batch * (jobs - left) / jobs }' <<<"$report"
}

beside_pgmq() {
    local system
    for system in pgmq millpond; do
        reset_database
        print_rate "$1" "${system/pgmq/against}" "$(rate "$system" "$2" "$3" --time "$seconds")"
    done
}

through_a_server() {
    local row="the crowd through one server, against pgmq singly from 64 clients" server
    reset_database
    print_rate "$row" against "$(rate pgmq 1 64 --time "$seconds")"
    "$MILLPOND" serve --postgres "$url" --http "$port" --stomp off >/dev/null 3>&- &
    server=$!
    print_rate "$row" millpond "$(load --wait 10 --producers 64 --consumers 16 --window 1 --prefetch 16 --seconds "$seconds" | jq .msgs_per_sec)"
    kill "$server" && wait "$server"
}

from_backlogs() {
    local count column=against
    for count in 1000 1000000; do
        reset_database
        sql "select count(*) from generate_series(1, $count / 1000) n,
            millpond.send_batch('jobs', array_fill(n::text || '$body', '{1000}'))" >/dev/null
        "$postgres" psql "${url/app@/postgres@}" -c 'vacuum analyze' -c checkpoint
        print_rate "singly from a backlog of a million, against one of a thousand" "$column" "$(rate millpond 1 8 --time 5)"
        column=millpond
    done
}

# under_a_snapshot BATCH CLIENTS: runs 100,000 jobs in ten parts while an old transaction stays open, and prints the
# rates of the first and last parts.
under_a_snapshot() {
    local tenth rates=() row="under an old snapshot, in batches of $1: the last tenth, against the first"
    reset_database
    coproc holder { "$postgres" psql "$url" --tuples-only --no-align; }
    echo 'begin isolation level repeatable read; select pg_current_xact_id();' >&"${holder[1]}"
    read -r <&"${holder[0]}"
    for tenth in {0..9}; do rates[tenth]=$(rate millpond "$1" "$2" --transactions $((10000 / $1 / $2))); done
    echo '\q' >&"${holder[1]}"
    print_rate "$row" against "${rates[0]}"
    print_rate "$row" millpond "${rates[9]}"
}

# shellcheck disable=SC2016 # These are jq's variables.
compare='table(["jobs a second", "millpond", "against", "ratio"];
    each(.row) as $row | map(select(.row == $row)) | [("millpond", "against") as $column | map(select(.column == $column)) | median(.rate)]
    | [$row, (.[] | grouped), (.[0] / .[1] | places(2))])'
for round in $rounds; do
    beside_pgmq "SQL, singly, 8 clients, against pgmq" 1 8
    beside_pgmq "SQL, batches of 100, 4 clients, against pgmq" 100 4
    through_a_server
    ((round > 1)) || { from_backlogs && under_a_snapshot 100 4 && under_a_snapshot 1 8; }
done | tabulate "$compare"
