#!/usr/bin/env bash
# Measures the npm package beside BullMQ, and prints Markdown. millpond syncs, and Redis keeps nothing on disk.
#
#   bench/typescript.sh [SCRATCH_DIR]      ROUNDS (5) sets the length. Linux only.
set -euo pipefail
# shellcheck source=bench/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"
build
need redis-server redis-server
use_scratch "${1:-}"

cp "$bench"/typescript/* "$scratch"
install_npm_package "$scratch"

start
start_redis
export MILLPOND_URL=http://127.0.0.1:$port
node "$scratch/compare.js"
echo
echo "Node $(node --version)"
redis-server --version | cut -d' ' -f1-3
(cd "$scratch" && npm list --depth 0 | grep -oE '(bullmq|ioredis)@.*')
