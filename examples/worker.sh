#!/usr/bin/env bash
# A worker that needs only curl and jq: ./worker.sh QUEUE
set -euo pipefail
url=${MILLPOND_URL:-http://localhost:1337}/api/queues/$(jq -rn --arg queue "$1" '$queue | @uri')

# Your work goes here, with the body on standard input. It has to end within the lease, and be safe to repeat.
handle() {
    jq -r '"writing to " + .to'
}

call() {
    curl -sS --fail-with-body --retry 10 --retry-connrefused "$url/$1" -d "$2" -H 'Content-Type: application/json' \
        ${MILLPOND_TOKEN:+-H "Authorization: Bearer $MILLPOND_TOKEN"}
}

while true; do
    # If curl tried more than once, the last answer counts.
    job=$(call receive '{"wait":"30s","lease":"5m"}' | jq -cs '.[-1].messages[0] // empty')
    [[ -n $job ]] || continue
    if jq -j .body <<<"$job" | handle; then
        call ack "$(jq '{receipts: [.receipt]}' <<<"$job")" >/dev/null
    else
        call nack "$(jq --arg error "exit status $?" '{receipts: [.receipt], $error}' <<<"$job")" >/dev/null
    fi
done
