#!/usr/bin/env bash
# Measures the dashboard's pages in Chromium, and prints Markdown.
set -euo pipefail
# shellcheck source=bench/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"
build
"$bench/../scripts/set-up" >&2
BINARY=$MILLPOND node "$bench/../tests/dashboard/measure.js"
