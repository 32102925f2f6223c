#!/usr/bin/env bash
# Takes a million lines through `send --lines`, `export` and `import`, on a directory and through a
# server. Prints Markdown.
#
#   bench/moving.sh [SCRATCH_DIR]
set -euo pipefail
# shellcheck source=bench/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"
need /usr/bin/time time
build
use_scratch "${1:-}"
count=${LINES_TO_MOVE:-1000000}
seq -f '%0100.0f' "$count" >"$scratch/lines"

# measure LABEL ARGUMENT...: runs millpond with the arguments, and prints a table row with its rate and peak memory.
measure() {
    /usr/bin/time -o "$scratch/time" -f '%e %M' "$MILLPOND" "${@:2}" >/dev/null
    tabulate "[\"$1\", ($count / .[0], .[1] / 1024 | grouped)] | row" <"$scratch/time"
}

echo "| | lines a second | the client's peak MiB |"
echo "|---|---|---|"
measure "send --lines, to a directory" send q --lines "$scratch/lines" --url "$scratch/one" 2>/dev/null
measure "export, from there" export "$scratch/export" --url "$scratch/one"
measure "import, to a directory" import "$scratch/export" --url "$scratch/two" 2>/dev/null

export MILLPOND_URL=http://127.0.0.1:$port
start
measure "send --lines, to a server" send q --lines "$scratch/lines"
measure "export, from there" export "$scratch/export"
# An export sends its first bytes after it has taken its snapshot, so their delay bounds the snapshot's time.
snapshot=$(curl -s -o /dev/null -w '%{time_starttransfer}' "$MILLPOND_URL/api/export")
"$MILLPOND" queue delete q --yes >/dev/null
measure "import, to a server" import "$scratch/export"
echo
echo "The export's snapshot held up the server's other calls for at most $(jq '. * 1000 | ceil' <<<"$snapshot") ms."
