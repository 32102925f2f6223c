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

# measure NAME SERVER PROTOCOL CLIENTS [OPTION]...: runs a load on a fresh server.
measure() {
    "$bench/peers.sh" stop "$scratch/server"
    rm -rf "$scratch/server"
    "$bench/peers.sh" start "$2" "$([[ $2 == moto ]] && echo fast || echo durable)" "$port" "$scratch/server" >/dev/null
    "$QLOAD" "$3" --port "$port" --queue jobs --producers "$4" --consumers "$4" --window 10 \
        --seconds "$seconds" --timeout 600 --server-pid "$(pid)" "${@:5}" | label "$1" "$4"
}

for _ in $rounds; do
    for clients in 1 4 16 64; do
        measure "native API" millpond millpond $clients
        measure "SQS's API" millpond sqs $clients
        measure "SQS's API, FIFO with 1,000 groups" millpond sqs $clients --keys 1000
    done
    # With more clients moto is slower, and hands some messages to two of them at once.
    measure "$moto" moto sqs 1
done >"$scratch/runs.json"

# shellcheck disable=SC2016 # These are jq's variables.
tabulate '
    def loads($name): named($name) | each(.load) as $load | map(select(.load == $load));
    [each(.name)] as [$native, $sqs, $fifo, $moto]
    | [loads($sqs) | rate] as $rates
    | (named($moto) | rate) as $moto_rate
    | table(["jobs a second (the server'\''s µs of CPU a job)", (each(.load) | "\(.) + \(.) clients")];
        (($native, $sqs, $fifo) as $name | [$name, (loads($name) | "\(rate | grouped) (\(median(.server_cpu_us_per_msg) | places(1)))")]),
        ["\($sqs), to the \($native)", ([$rates, [loads($native) | rate]] | transpose[] | .[0] / .[1] | places(2))]),
    "",
    "With 1 + 1 clients, \($moto) does \($moto_rate | grouped) jobs a second, in memory. millpond does \($rates[0] / $moto_rate | grouped) times that."
' <"$scratch/runs.json"
