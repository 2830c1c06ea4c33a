#!/usr/bin/env bash
set -euo pipefail
umask 022

usage() {
    cat <<'END'
usage: install.sh [node] [gateway] [--from SOURCE] [--python PROGRAM]
       install.sh uninstall [--purge]

Installs or upgrades AgentENV as systemd services. With neither `node` nor `gateway`, it takes those
that are installed, or else a node. API_ADDR and AENV_* variables are saved as their settings.

  --from SOURCE     a checkout, a wheel, or a git+https:// URL; by default, this checkout
  --python PROGRAM  Python 3.11 or later; by default, /usr/bin/python3
  --purge           also delete the settings, and /var/lib/aenv with its sandboxes and snapshots
END
}

here=$(cd "$(dirname "$0")" && pwd)
prefix=/opt/aenv
units=/etc/systemd/system
home=/var/lib/aenv
declare -A service_of=([node]=aenv [gateway]=aenv-gateway)

say() { echo "$*" >&2; }

fail() {
    say "error: $*"
    exit 1
}

# It does not while a machine's image is being made.
systemd_runs() { [ -d /run/systemd/system ]; }

property() { systemctl show --value --property "$2" "$1"; }

given_settings() { compgen -e | grep -xE 'API_ADDR|AENV_[A-Z0-9_]+' || true; }

check_settings() {
    local name
    for name in $(given_settings); do
        [[ ${!name} != *$'\n'* ]] || fail "$name has a line break in it"
    done
    [[ " ${roles[*]} " == *" gateway "* ]] || return 0
    [ ${#roles[@]} = 1 ] || [ -z "${API_ADDR:-}" ] ||
        fail "a node and a gateway cannot both listen on API_ADDR; install one at a time"
    for name in AENV_DATABASE_URL AENV_API_KEY; do
        [ "${!name:-}" ] || grep -qsE "^($name|AENV_CONFIG_PATH)=" /etc/default/aenv-gateway ||
            [ "${AENV_CONFIG_PATH:-}" ] || fail "a gateway needs $name"
    done
}

make_venv() {
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        fail "$python is not Python 3.11 or later; name one with --python"
    "$python" -m venv --clear "$1"
}

run_pip() { "$1/bin/python" -m pip --quiet --disable-pip-version-check "${@:2}"; }

# Sets `wheel`, and `pins` to the versions that a checkout was tested with.
find_wheel() {
    wheel=$source pins=()
    [ ! -f "$source" ] || return 0
    if [ -d "$source" ]; then
        # A build leaves files, which would be root's in someone's checkout.
        mkdir "$work/source"
        cp -r "$source"/{LICENSE,README.md,benchmarks,console,hatch_build.py,native,pyproject.toml,src} "$work/source"
        rm -rf "$work/source"/{console/node_modules,src/agentenv/bin}
        pins=(--constraint "$source/requirements.lock")
        source=$work/source
    fi
    say "Building the package"
    make_venv "$work/builder"
    run_pip "$work/builder" wheel --no-deps --wheel-dir "$work/wheel" "$source"
    wheel=$(echo "$work"/wheel/*.whl)
}

# Each has a directory of its own, since a running server goes on importing from the old one.
install_release() {
    release=$prefix/releases/$(cat "$wheel" "${pins[@]:1}" | sha256sum | cut -c -16)
    [ ! -e "$release/complete" ] || return 0
    say "Installing into $release"
    make_venv "$release"
    run_pip "$release" install "${pins[@]}" "$wheel"
    "$release/bin/aenv" --help >/dev/null
    sync --file-system "$release"
    touch "$release/complete"
}

# Copies a file into place if it differs, and then notes that the service must restart.
place() {
    local service=$1 mode=$2 from=$3 to=$4
    cmp --silent "$from" "$to" && return
    install -D --mode "$mode" "$from" "$to.new"
    mv "$to.new" "$to"
    touch "$prefix/$service.stale"
}

save_settings() {
    local name line file=/etc/default/$1 draft=$work/settings
    if [ -e "$file" ]; then
        cp "$file" "$draft"
    else
        echo "# Settings, as variables. After a change: systemctl restart $1" >"$draft"
    fi
    for name in $(given_settings); do
        line=$name=\"$(printf %s "${!name}" | sed 's/[\\"`$]/\\&/g')\"
        grep -qxF "$line" "$draft" && continue
        { grep -v "^$name=" "$draft" || true; echo "$line"; } >"$draft.new"
        mv "$draft.new" "$draft"
    done
    place "$1" 600 "$draft" "$file"
}

switch_release() {
    local role old
    old=$(readlink "$prefix/current") || true
    [ "$old" != "$release" ] || return 0
    for role in "${!service_of[@]}"; do
        touch "$prefix/${service_of[$role]}.stale"
    done
    [ -z "$old" ] || ln -sfn "$old" "$prefix/previous"
    ln -sfn "$release" "$prefix/next"
    mv --no-target-directory "$prefix/next" "$prefix/current"
    ln -sfn "$prefix/current/bin/aenv" /usr/local/bin/aenv
}

remove_old_releases() {
    local each
    for each in "$prefix"/releases/*; do
        [ "$each" -ef "$prefix/current" ] || [ "$each" -ef "$prefix/previous" ] || rm -r "$each"
    done
}

start() {
    local service=$1 verb=start pid
    [ ! -e "$prefix/$service.stale" ] || verb=restart
    say "Waiting for $service; to watch it: journalctl -fu $service"
    if systemctl "$verb" "$service"; then
        rm -f "$prefix/$service.stale"
        pid=$(property "$service" MainPID)
        while [ "$pid" != 0 ] && [ -d "/proc/$pid" ]; do
            if grep -qs E2B_API_KEY "/run/$service/exports"; then
                say "$service is ready. The lines for the SDKs are in /run/$service/exports"
                return
            fi
            sleep 1
        done
    fi
    journalctl --no-pager --output cat --lines 20 --unit "$service" >&2 || true
    fail "$service did not start; its settings are in /etc/default/$service"
}

installed_roles() {
    local role
    for role in node gateway; do
        [ ! -e "$units/${service_of[$role]}.service" ] || echo "$role"
    done
}

install_all() {
    local role service
    [ ${#roles[@]} != 0 ] || mapfile -t roles < <(installed_roles)
    [ ${#roles[@]} != 0 ] || roles=(node)
    check_settings
    for role in "${roles[@]}"; do
        "$here/install-packages.sh" "$role" >&2
    done
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    find_wheel
    install_release
    # Up to here, a failure has left the services as they were.
    switch_release
    for role in "${roles[@]}"; do
        service=${service_of[$role]}
        save_settings "$service"
        place "$service" 644 "$here/systemd/$service.service" "$units/$service.service"
        if [ "$role" = node ]; then
            place aenv 644 "$here/systemd/aenv-sandboxes.service" "$units/aenv-sandboxes.service"
            place aenv 644 "$here/systemd/make_cgroups.py" "$prefix/make_cgroups.py"
        fi
        systemctl enable --quiet "$service"
    done
    if systemd_runs; then
        systemctl daemon-reload
        for role in $(installed_roles); do
            service=${service_of[$role]}
            # One that was not asked for must not be left on a release that is about to go.
            if [[ " ${roles[*]} " == *" $role "* ]] || systemctl is-active --quiet "$service"; then
                start "$service"
            fi
        done
    else
        say "systemd is not running, so the services will start at the next boot"
    fi
    remove_old_releases
}

uninstall_all() {
    local role
    for role in $(installed_roles); do
        ! systemd_runs || systemctl stop "${service_of[$role]}"
    done
    if systemd_runs && systemctl is-active --quiet aenv-sandboxes; then
        [ "$(property aenv-sandboxes TasksCurrent)" = 1 ] ||
            fail "some sandboxes could not be paused; see \`journalctl -u aenv\`, start it, and try again"
        kill "$(property aenv-sandboxes MainPID)"
    fi
    for role in $(installed_roles); do
        systemctl disable --quiet "${service_of[$role]}"
    done
    rm -f "$units"/aenv{,-sandboxes,-gateway}.service
    [ "$(readlink /usr/local/bin/aenv)" != "$prefix/current/bin/aenv" ] || rm /usr/local/bin/aenv
    rm -rf "$prefix"
    ! systemd_runs || systemctl daemon-reload
    if [ -z "$purge" ]; then
        say "Uninstalled. $home and /etc/default/aenv* are kept; --purge deletes them"
        return
    fi
    grep -shE '^AENV_\w+_(PATH|STORE)=' /etc/default/aenv | sed 's/^/Not deleted: /' >&2 || true
    rm -f /etc/default/aenv{,-gateway}
    if [ -d "$home" ]; then
        # It may be a mount point.
        find "$home" -xdev -mindepth 1 -delete
        rmdir "$home" 2>/dev/null || true
    fi
}

action=install_all roles=() purge='' source=$here/.. python=/usr/bin/python3
while [ $# != 0 ]; do
    case $1 in
    node | gateway) roles+=("$1") ;;
    uninstall) action=uninstall_all ;;
    --purge) purge=yes ;;
    --from) source=${2:-} && shift ;;
    --python) python=${2:-} && shift ;;
    -h | --help) usage && exit ;;
    *) fail "unknown argument '$1'; see --help" ;;
    esac
    [ $# != 0 ] || fail "--from and --python each need a value"
    shift
done
if [ $action = uninstall_all ]; then
    [ ${#roles[@]} = 0 ] || fail "uninstall removes both services; for one: systemctl disable --now"
else
    [ -z "$purge" ] || fail "--purge goes only with uninstall"
    [[ $source == git+* || -f $source/hatch_build.py || (-f $source && $source == *.whl) ]] ||
        fail "'$source' is not a checkout, a wheel or a git+ URL"
fi
[ "$(id -u)" = 0 ] || fail "run this as root; \`sudo -E\` keeps the variables"
command -v systemctl >/dev/null || fail "this host has no systemd; use the image, or scripts/run"
exec 9<"$units"
flock --nonblock 9 || fail "another install.sh is running"
$action
