#!/usr/bin/env bash
# Measures the Python package beside Celery and Dramatiq, and prints Markdown. millpond syncs, and Redis keeps nothing on
# disk.
#
#   bench/python.sh [SCRATCH_DIR]      ROUNDS (3) sets the length. Linux only.
set -euo pipefail
# shellcheck source=bench/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"
build
need_redis
use_scratch "${1:-}"

venv=$bench/target/python
[[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
"$venv/bin/pip" install --quiet --disable-pip-version-check 'celery[redis]' 'dramatiq[redis]' hiredis "$bench/../clients/python"

start
start_redis
export MILLPOND_URL=http://127.0.0.1:$port PYTHONDONTWRITEBYTECODE=1
"$venv/bin/python" "$bench/python/compare.py"
echo
peers=$("$venv/bin/pip" list --disable-pip-version-check | awk '/^(celery|dramatiq) / { printf "%s %s, ", $1, $2 }')
echo "On Python $(version_of "$venv/bin/python"), with ${peers}and Redis $(version_of "$REDIS")."
