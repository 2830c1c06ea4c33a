#!/usr/bin/env bash
# Installs the Debian or Ubuntu packages that a node or a gateway needs, if any is missing.
set -euo pipefail

packages=(ca-certificates python3-venv)
if [ "${1:?usage: install-packages.sh node|gateway}" = node ]; then
    packages+=(debian-archive-keyring e2fsprogs kmod libseccomp2 mmdebstrap mount nftables slirp4netns)
    case $(uname -m) in
    aarch64) packages+=(qemu-system-arm) ;;
    *) packages+=(qemu-system-x86) ;;
    esac
fi

if ! command -v apt-get >/dev/null; then
    echo "warning: there is no apt, so install these under your system's names: ${packages[*]}" >&2
    exit 0
fi
states=$(dpkg-query --show --showformat '${db:Status-Status}\n' "${packages[@]}" 2>&1 | sort -u) || true
[ "$states" != installed ] || exit 0
# One unreachable source of some other software should not stop this.
apt-get update -qq || true
DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends -o DPkg::Lock::Timeout=300 "${packages[@]}"
