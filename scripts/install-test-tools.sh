#!/bin/sh
# Installs whichever of redis-server, strace and Chromium the tests would not find.
set -eu

has() { command -v "$1" >/dev/null; }

from_apt() {
    has apt-get || return 1
    as_root=$([ "$(id -u)" = 0 ] || echo "sudo -n")
    $as_root apt-get update -qq && $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$1"
}

from_conda_forge() {
    for conda in micromamba mamba conda; do
        has $conda && $conda create -y -q -p "$PWD/.tools" --override-channels -c conda-forge "$1" && return
    done
    return 1
}

has redis-server || from_apt redis-server || { has brew && brew install redis; } ||
    from_conda_forge redis-server || { echo "Install redis-server, then try again." >&2 && exit 1; }
[ "$(uname)" != Linux ] || has strace || from_apt strace || from_conda_forge strace ||
    { echo "Install strace, then try again." >&2 && exit 1; }
has chromium || has chromium-browser || has google-chrome || from_apt chromium ||
    playwright install chromium
