#!/usr/bin/env bash
# A worker that needs only curl and jq: ./worker.sh QUEUE
set -uo pipefail
url=${MILLPOND_URL:-http://localhost:1337}/api/queues/$(jq -rn --arg queue "$1" '$queue | @uri')

# Your work goes here, with the body on standard input. It has to end within the lease, and be safe to repeat.
handle() {
    jq -er '"writing to " + (.to | strings)'
}

# call ACTION JSON: calls the queue's API, retries temporary failures, and leaves the answer in $reply.
call() {
    local status
    while true; do
        # The access token goes through standard input, since an argument would show in `ps`.
        reply=$(curl -sS "$url/$1" -d "$2" -H 'Content-Type: application/json' --max-time 60 --write-out '%{http_code}' \
            -H @- <<<"${MILLPOND_TOKEN:+Authorization: Bearer $MILLPOND_TOKEN}") || reply=000
        status=${reply: -3} reply=${reply%???}
        case $status in
        200) return ;;
        000 | 408 | 429 | 5??) sleep 1 ;;
        *) echo "$reply" >&2 && exit 1 ;;
        esac
    done
}

while true; do
    call receive '{"wait":"30s","lease":"5m"}'
    job=$(jq -c '.messages[0] // empty' <<<"$reply")
    [[ -n $job ]] || continue
    # Do not make this the condition of an `if`: there, `set -e` would not stop `handle` when a command fails.
    (set -e; handle) < <(jq -r '.body_base64 // (.body | @base64)' <<<"$job" | base64 -d)
    ended=$?
    # With `late`, an ack or nack still counts if an outage delays it past the lease.
    if ((ended == 0)); then
        call ack "$(jq '{receipts: [.receipt], late: true}' <<<"$job")"
    else
        call nack "$(jq --arg error "exit status $ended" '{receipts: [.receipt], late: true, $error}' <<<"$job")"
    fi
done
