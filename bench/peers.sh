#!/usr/bin/env bash
# Starts and stops the queue servers we compare against, on 127.0.0.1 only.
#
#   peers.sh start NAME MODE PORT DIR   start, wait for the port, print qload's arguments
#   peers.sh stop DIR                   SIGTERM and wait (SIGKILL after 30 s)
#   peers.sh crash DIR                  SIGKILL; a later start reuses the data
#
# NAME             MODE durable                 MODE fast
# beanstalkd       binlog, fsync always         binlog, fsync every 50 ms (default)
# redis, valkey    AOF, appendfsync always      AOF, appendfsync everysec (default)
# nats             sync_interval always (2.10+) file store, default sync
# rabbitmq         classic queue, persistent    classic queue, transient messages
# rabbitmq-quorum  quorum queue                 -
# postgres         synchronous_commit on        synchronous_commit off
# tlq              -                            memory only
# moto             -                            memory only
# millpond         sync                         --memory
# millpond-stomp   sync                         --memory
# relay            only syncs and hands jobs on -
#
# millpond also has the MODE flush.
#
# DIR gets the data (data/), the log (log) and the server's process id (pid).
# RabbitMQ also takes PORT+1 (distribution) and PORT+2 (epmd), and millpond-stomp PORT+1 (HTTP).
# TLQ binds every interface, so it starts only where loopback is the only one up:
#   unshare -n bash -c 'ip link set lo up; peers.sh start tlq fast PORT DIR; ...'
# MILLPOND, RELAY, REDIS, VALKEY, NATS_SERVER, TLQ, MOTO, RABBITMQ_SERVER and PG_BIN override
# where the programs are looked for; the defaults suit Debian's packages.
set -euo pipefail

die() { echo "peers.sh: $*" >&2; exit 1; }
usage() { sed -n '2,/^set /s/^# \{0,1\}//p' "$0" >&2; exit 2; }
by_mode() { if [[ $mode == durable ]]; then echo "$1"; else echo "$2"; fi; }
listening() { [[ -n $(ss -Hltn "sport = :$1") ]]; }

# birth PID: prints the process's start time, which tells it from a later process with the same id. Prints nothing once
# the process has ended.
birth() { sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | awk '$1 != "Z" || $18 > 1 { print $20 }' || true; }
alive() { [[ -s $dir/$1.birth && $(birth "$(<"$dir/$1")") == "$(<"$dir/$1.birth")" ]]; }

# spawn PIDFILE COMMAND...: runs the command in the background, and records its process id and start time.
spawn() {
    local file=$1; shift
    (cd "$dir" && exec "$@") >>"$dir/log" 2>&1 </dev/null &
    echo $! >"$dir/$file"
    birth $! >"$dir/$file.birth"
}

# end PIDFILE SIGNAL: signals the process and waits for it to end, sending SIGKILL after 30 s.
end() {
    alive "$1" || return 0
    local pid waited=0
    pid=$(<"$dir/$1")
    kill "-$2" "$pid"
    while alive "$1"; do
        ((++waited != 1500)) || kill -KILL "$pid"
        sleep 0.02
    done
    rm -f "$dir/$1" "$dir/$1.birth"
}

start_beanstalkd() {
    spawn pid beanstalkd -l 127.0.0.1 -p "$port" -b data -f "$(by_mode 0 50)"
    args="beanstalkd --port $port"
}

start_redis() {
    spawn pid "${1:-${REDIS:-redis-server}}" --bind 127.0.0.1 --port "$port" --dir data --save '' \
        --appendonly yes --appendfsync "$(by_mode always everysec)"
    args="redis --port $port"
}

start_valkey() { start_redis "${VALKEY:-valkey-server}"; }

start_nats() {
    local server=${NATS_SERVER:-nats-server}
    [[ $mode == fast || ! $("$server" -v) =~ v2\.[0-9]\. ]] || die "durable mode needs NATS 2.10 or later"
    cat >"$dir/nats.conf" <<EOF
listen: "127.0.0.1:$port"
jetstream { store_dir: "$dir/data" $(by_mode ', sync_interval: always' '') }
EOF
    spawn pid "$server" -c nats.conf
    args="nats --port $port"
}

start_rabbitmq() {
    # Run RabbitMQ's own script, because Debian's wrapper would switch user and directories.
    local server=${RABBITMQ_SERVER:-$(dirname "$(command -v rabbitmq-server)")/../lib/rabbitmq/bin/rabbitmq-server}
    echo '[rabbitmq_stomp].' >"$dir/plugins"
    : >"$dir/env.conf"
    cat >"$dir/rabbitmq.conf" <<EOF
listeners.tcp = none
stomp.listeners.tcp.1 = 127.0.0.1:$port
EOF
    export ERL_EPMD_ADDRESS=127.0.0.1 ERL_EPMD_PORT=$((port + 2))
    if ! alive epmd.pid; then
        ! listening "$ERL_EPMD_PORT" || die "port $ERL_EPMD_PORT is taken"
        spawn epmd.pid epmd
        until listening "$ERL_EPMD_PORT"; do alive epmd.pid || die "epmd ended"; sleep 0.01; done
    fi
    # RUNNING_UNDER_SYSTEMD makes the script exec the VM, so the pid is the broker's.
    spawn pid env HOME="$dir" RUNNING_UNDER_SYSTEMD=true \
        RABBITMQ_NODENAME="peer$port@localhost" RABBITMQ_DIST_PORT=$((port + 1)) \
        RABBITMQ_CONF_ENV_FILE="$dir/env.conf" RABBITMQ_CONFIG_FILE="$dir/rabbitmq.conf" \
        RABBITMQ_ENABLED_PLUGINS_FILE="$dir/plugins" RABBITMQ_MNESIA_BASE="$dir/data" \
        RABBITMQ_LOG_BASE="$dir" RABBITMQ_LOGS=- \
        RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS='-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}' \
        "$server"
    args="stomp --port $port$(by_mode '' ' --transient')"
}

start_rabbitmq-quorum() {
    [[ $mode == durable ]] || die "quorum queues have no fast mode"
    start_rabbitmq
    args+=" --header x-queue-type:quorum"
}

start_moto() {
    [[ $mode == fast ]] || die "moto has no durable mode"
    spawn pid "${MOTO:-moto_server}" --host 127.0.0.1 --port "$port"
    args="sqs --port $port"
}

start_postgres() {
    local bin=${PG_BIN:-$(find /usr/lib/postgresql -name bin | sort -V | tail -1)} as=()
    if ((EUID == 0)); then
        chown postgres "$dir" "$dir/data"
        as=(setpriv --reuid postgres --regid postgres --clear-groups)
    fi
    [[ -f $dir/data/PG_VERSION ]] ||
        (cd "$dir" && "${as[@]}" "$bin/initdb" -N -A trust -U postgres -D data) >>"$dir/log"
    spawn pid "${as[@]}" "$bin/postgres" -D data -h 127.0.0.1 -p "$port" -k '' \
        -c synchronous_commit="$(by_mode on off)"
    args="-h 127.0.0.1 -p $port -U postgres" # for psql and pgbench
}

start_tlq() {
    [[ $mode == fast ]] || die "TLQ has no durable mode"
    [[ $(ip -o link show up | wc -l) == 1 ]] || die "TLQ binds every interface: use a network namespace"
    spawn pid env TLQ_PORT="$port" "${TLQ:-tlq}"
    args="tlq --port $port"
}

# serve HTTP STOMP: starts millpond on these two addresses, with the storage that $mode names.
serve() {
    local -A storage=([durable]=--durability=sync [flush]=--durability=flush [fast]=--memory)
    spawn pid "${MILLPOND:-millpond}" serve --http "$1" --stomp "$2" "${storage[$mode]}"
}

start_millpond() {
    serve "127.0.0.1:$port" off
    args="millpond --port $port"
}

start_millpond-stomp() {
    serve "127.0.0.1:$((port + 1))" "127.0.0.1:$port"
    args="stomp --port $port"
}

start_relay() {
    [[ $mode == durable ]] || die "the relay has no fast mode"
    spawn pid "${RELAY:-relay}" "$port" data/journal
    args="stomp --port $port"
}

case ${1:-}/$# in
start/5)
    name=$2 mode=$3 port=$4
    [[ $mode =~ ^(durable|fast)$ || $name/$mode == millpond*/flush ]] || usage
    [[ $port =~ ^[0-9]+$ && $(type -t "start_$name") ]] || usage
    mkdir -p "$5/data"
    dir=$(realpath "$5")
    ! alive pid || die "a server is already running in $dir"
    ! listening "$port" || die "port $port is taken"
    "start_$name"
    # Restarts are timed through this loop, so it seldom runs `ss` or `alive`, which take a core from the server.
    tries=0
    until { : <"/dev/tcp/127.0.0.1/$port"; } 2>/dev/null; do
        if ((++tries % 50 == 0)) && { ! alive pid || ((SECONDS > 300)); }; then
            end pid KILL
            end epmd.pid TERM
            die "$name did not start; see $dir/log"
        fi
        sleep 0.01
    done
    echo "$args"
    ;;
stop/2)
    dir=$2
    end pid TERM
    end epmd.pid TERM
    ;;
crash/2)
    dir=$2
    end pid KILL
    end epmd.pid TERM
    ;;
*) usage ;;
esac
