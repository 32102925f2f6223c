#!/usr/bin/env bash
# Measures SQS's API in batches of ten, beside the native API and moto's server, and prints Markdown.
#
#   bench/sqs.sh [SCRATCH_DIR]      ROUNDS (3) and RUN_SECONDS (2) set the length. Linux only.
set -euo pipefail
# shellcheck source=bench/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"
build
use_scratch "${1:-}"
export MOTO=$bench/target/peers/moto/bin/moto_server
[[ -x $MOTO ]] || { python3 -m venv "${MOTO%/bin/*}" && "${MOTO%/*}/pip" install --quiet --disable-pip-version-check 'moto[server]'; }
moto="moto $("${MOTO%/*}/python" -c 'import moto; print(moto.__version__)')"

# measure NAME SERVER PROTOCOL [OPTION]...: runs each load on a fresh server.
measure() {
    local clients
    "$bench/peers.sh" stop "$scratch/server"
    rm -rf "$scratch/server"
    "$bench/peers.sh" start "$2" "$([[ $2 == moto ]] && echo fast || echo durable)" "$port" "$scratch/server" >/dev/null
    for clients in 1 4 16; do
        "$QLOAD" "$3" --port "$port" --queue "with-$clients" --producers $clients --consumers $clients --window 10 \
            --seconds "$seconds" --timeout 600 --server-pid "$(pid)" "${@:4}" | label "$1" $clients
    done
}

for _ in $rounds; do
    measure "native API" millpond millpond
    measure "SQS's API" millpond sqs
    measure "SQS's API, FIFO with 1,000 groups" millpond sqs --keys 1000
    measure "$moto, memory only" moto sqs
done >"$scratch/runs.json"

# shellcheck disable=SC2016 # These are jq's variables.
tabulate '
    def loads($name): named($name) | each(.load) as $load | map(select(.load == $load));
    [each(.name)] as [$native, $sqs, $fifo, $moto]
    | def ratio($other): [[loads($sqs) | rate], [loads($other) | rate]] | transpose[] | .[0] / .[1];
    table(["jobs a second (the server'\''s µs of CPU a job)", (each(.load) | "\(.) + \(.) clients")];
        (each(.name) as $name | [$name, (loads($name) | "\(rate | grouped) (\(median(.server_cpu_us_per_msg) | places(1)))")]),
        ["\($sqs), to the \($native)", (ratio($native) | places(2))],
        ["\($sqs), to moto", (ratio($moto) | grouped)])
' <"$scratch/runs.json"
