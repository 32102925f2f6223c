# shellcheck shell=bash
# Functions that install the tools that the tests need. Other scripts source this file.

# need COMMAND PACKAGE: installs the package, unless the command is there already.
need() {
    command -v "$1" >/dev/null && return
    local as_root=()
    ((EUID == 0)) || as_root=(sudo)
    if command -v apt-get >/dev/null; then
        [[ -n ${apt_updated:-} ]] || "${as_root[@]}" apt-get update -qq
        apt_updated=1
        "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$2" >/dev/null
    elif command -v brew >/dev/null; then
        brew install "$2"
    else
        echo "$1 is needed: install the package $2, and run this again" >&2
        return 1
    fi
}

# Creates the tests' Python virtual environment, and sets $python to the directory of its programs.
need_python() {
    python=target/python/bin
    python3 -c 'import ensurepip' 2>/dev/null || need python3-venv python3-venv
    [[ -x $python/pip ]] || python3 -m venv target/python
    $python/pip install --quiet --disable-pip-version-check 'psycopg[binary]' 'stomp.py==9.*' \
        grpcio-health-checking grpcio-reflection boto3 'celery[sqs]' 'kombu!=5.7.0' 'ruff==0.17.*' 'mypy==2.*' uv
}

# The oldest Python that the package supports, and one that Django 6 does.
python_versions=(3.10 3.13)

# Runs uv, which finds those versions or else downloads them. With pyenv, the variable puts them on the path.
uv() {
    PYENV_VERSION=$(IFS=: && echo "${python_versions[*]}") target/python/bin/uv "$@"
}

# install_npm_package DIR...: packs clients/typescript, and installs that in each directory, with what it depends on.
install_npm_package() {
    local package project
    package=$(realpath "$1")/$(npm pack --silent --pack-destination "$1" "$(realpath "$(dirname "${BASH_SOURCE[0]}")/../clients/typescript")")
    for project; do npm install --silent --no-audit --no-fund --prefix "$project" "$package"; done
}
