#!/usr/bin/env bash
# Measures the npm package beside BullMQ, and prints Markdown. millpond syncs, and Redis keeps nothing on disk.
#
#   bench/typescript.sh [SCRATCH_DIR]      ROUNDS (3) sets the length. Linux only.
set -euo pipefail
# shellcheck source=bench/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"
build
need_redis
use_scratch "${1:-}"

cp "$bench"/typescript/* "$scratch"
install_npm_package "$scratch"

start
start_redis
export MILLPOND_URL=http://127.0.0.1:$port
node "$scratch/compare.js"
echo
echo "On Node $(version_of node), with BullMQ $(jq -r .version "$scratch/node_modules/bullmq/package.json") and Redis $(version_of "$REDIS")."
