#!/usr/bin/env bash
# Runs every benchmark, and writes the tables and the chart of docs/performance.md.
#
#   bench/run.sh [PART]...
#
# A part is named by its marker in that page. All of them take an hour and a half, and each is written as soon as it ends.
# TMPDIR has to be on the disk that you want to measure, with 20 GB free. Linux only; close everything else first.
set -euo pipefail
# shellcheck source=bench/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"
page=$bench/../docs/performance.md

# measure PART: prints the part's Markdown.
measure() {
    case $1 in
    jobs-on-postgres) ENGINE=postgres "$bench/jobs.sh" ;;
    postgres-*) "$bench/postgres.sh" "${1#postgres-}" ;;
    loads) CHART=${page%.md}.svg "$bench/loads.sh" ;;
    log)
        build_tool log-rates
        use_scratch "$TMPDIR"
        "$bench/target/release/log-rates" "$scratch"
        ;;
    memory)
        build
        "$bench/memory.py"
        ;;
    *) "$bench/$1.sh" ;;
    esac
}

mapfile -t known < <(sed -n 's/^<!-- run.sh: \(.*\) -->$/\1/p' "$page")
for part in "${@:-${known[@]}}"; do
    [[ " ${known[*]} " == *" $part "* ]] || { echo "$part is not a part; choose from: ${known[*]}" >&2 && exit 2; }
    echo "$part" >&2
    figures=$(measure "$part")
    written=$(FIGURES=$figures awk -v marker="<!-- run.sh: $part -->" '
        $0 == "<!-- end -->" { is_old = 0 }
        !is_old
        $0 == marker { print ENVIRON["FIGURES"]; is_old = 1 }' "$page")
    printf '%s\n' "$written" >"$page"
done
