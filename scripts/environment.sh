# Sourced by the other scripts, which run from anywhere. Nothing here writes to stdout, and a step
# that has been done costs no network.

shopt -s extglob
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
PATH=$PATH:/usr/sbin:/sbin

fail() {
    echo "error: $*" >&2
    exit 1
}

may_sudo() {
    local said
    [ -z "${AENV_WITHOUT_ROOT:-}" ] && command -v sudo >/dev/null || return 1
    said=$(LC_ALL=C sudo -nv 2>&1) || [[ $said == *" is required"* ]]
}

# The words that make a command run as root, with the variables that the product reads.
as_root=()
# For a user who cannot become root: where packages are unpacked instead of installed.
prefix=
libraries=lib/$(uname -m)-linux-gnu
if [ "$(id -u)" != 0 ] && ! may_sudo; then
    prefix=$root/.cache/prefix
    PATH=$prefix/usr/bin:$prefix/usr/sbin:$prefix/bin:$prefix/sbin:$PATH
    export LD_LIBRARY_PATH=$prefix/usr/$libraries:$prefix/$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
elif [ "$(id -u)" != 0 ]; then
    # Root has another home, so the user's own logins are named outright.
    [ ! -f "$HOME/.docker/config.json" ] || export DOCKER_CONFIG=${DOCKER_CONFIG:-$HOME/.docker}
    [ ! -f "$HOME/.aws/config" ] || export AWS_CONFIG_FILE=${AWS_CONFIG_FILE:-$HOME/.aws/config}
    [ ! -f "$HOME/.aws/credentials" ] ||
        export AWS_SHARED_CREDENTIALS_FILE=${AWS_SHARED_CREDENTIALS_FILE:-$HOME/.aws/credentials}
    wanted='^(AENV_.*|AWS_.*|DOCKER_CONFIG|API_ADDR|CI|npm_config_.*|(https?|no)_proxy)$'
    kept=$(compgen -e | grep -iE "$wanted" | paste -sd, || true)
    as_root=(sudo ${kept:+"--preserve-env=$kept"})
fi

unpack_packages() {
    local link apt=(apt-get -qq -o "Dir::State::Lists=$prefix/apt/lists" -o "Dir::Cache=$prefix/apt"
        -o Debug::NoLocking=1)
    echo "Unpacking $* into $prefix"
    mkdir -p "$prefix"/apt/{lists,archives}/partial
    "${apt[@]}" update || true
    "${apt[@]}" install --download-only --no-install-recommends "$@"
    find "$prefix/apt/archives" -name '*.deb' -print0 | xargs -0r -I{} dpkg -x {} "$prefix"
    find "$prefix" -lname '/*' | while read -r link; do
        [ ! -e "$prefix$(readlink "$link")" ] || ln -sfn "$prefix$(readlink "$link")" "$link"
    done
    rm -r "$prefix/apt"
}

install_packages() {
    command -v apt-get >/dev/null || fail "install these, under your system's names for them: $*"
    if [ "$prefix" ]; then
        unpack_packages "$@" >&2
        return
    fi
    echo "Installing $*" >&2
    # One unreachable source of some other software should not stop this.
    "${as_root[@]}" apt-get update -qq >&2 || true
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends -o DPkg::Lock::Timeout=300 "$@" >&2
}

# Each argument is a program's name, a library's or a file's path, then "=", then the package that has it.
need() {
    local wanted missing=()
    for wanted in "$@"; do
        case $wanted in
        /*) [ -e "${wanted%=*}" ] || [ -e "$prefix${wanted%=*}" ] ;;
        lib*.so.*) [[ $(ldconfig -p) == *"${wanted%=*} "* ]] ||
            [[ $prefix && -e $prefix/usr/$libraries/${wanted%=*} ]] ;;
        *) command -v "${wanted%=*}" >/dev/null ;;
        esac || missing+=("${wanted#*=}")
    done
    [ ${#missing[@]} = 0 ] || install_packages "${missing[@]}"
}

find_python() {
    local name
    for name in python3 python3.13 python3.12 python3.11; do
        if "$name" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    return 1
}

make_venv() {
    [ -z "$prefix" ] || find_python >/dev/null ||
        fail "put Python 3.11 or later, with its venv module, on the PATH; conda and uv have it"
    find_python >/dev/null || install_packages python3-venv
    find_python >/dev/null || install_packages python3.11-venv
    "$(find_python)" -m venv --clear "$venv" >&2
}

# Runs a command unless it has succeeded before with the same text on stdin.
once() {
    local stamp=$venv/$1.stamp digest
    digest=$(sha256sum)
    shift
    [ "$(cat "$stamp" 2>/dev/null)" != "$digest" ] || return 0
    "$@" >&2 </dev/null
    echo "$digest" >"$stamp"
}

pip_install() {
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-deps "$@"
}

install_libraries() {
    echo "Installing Python packages"
    pip_install --requirement "$root/requirements.lock"
}

install_agentenv() {
    echo "Compiling envd, blockd and the console (the first time takes about a minute)"
    pip_install --no-build-isolation --no-index --editable "$root"
}

prepare() {
    local qemu=qemu-system-x86_64=qemu-system-x86 for_setup=()
    [ "$(uname -m)" != aarch64 ] || qemu=qemu-system-aarch64=qemu-system-arm
    # Without apt, the guest's files come from another machine, and `aenv doctor` says how.
    ! command -v apt-get >/dev/null || for_setup=(mmdebstrap=mmdebstrap depmod=kmod
        /usr/share/keyrings/debian-archive-keyring.gpg=debian-archive-keyring
        /etc/ssl/certs/ca-certificates.crt=ca-certificates)
    need "$qemu" mke2fs=e2fsprogs mount=mount nft=nftables slirp4netns=slirp4netns \
        libseccomp.so.2=libseccomp2 "${for_setup[@]}" "$@"
    prepare_python
}

# Refuses to begin what would exhaust this machine. The sizes are in MiB.
require_room() {
    local memory disk
    memory=$(awk '/^MemAvailable:/ { print int($2 / 1024) }' /proc/meminfo)
    disk=$(df -Pm "$4" | awk 'NR == 2 { print $4 }')
    [ "$memory" -ge "$2" ] || fail "$1 needs $2 MiB of free memory, and there are $memory"
    [ "$disk" -ge "$3" ] || fail "$1 needs $3 MiB of free disk, and $4 has $disk"
}

prepare_python() {
    (
        flock 9
        # A virtual environment does not survive a move of its folder.
        if [ "$(cat "$venv/root.stamp" 2>/dev/null)" != "$root" ] || [ ! -x "$venv/bin/python" ]; then
            require_room "installing the Python packages" 768 2048 "$root"
            make_venv
            echo "$root" >"$venv/root.stamp"
        fi
        once libraries install_libraries <"$root/requirements.lock"
        cd "$root"
        [ -d src/agentenv/bin ] || rm -f "$venv/agentenv.stamp"
        # An architecture that has been asked for once stays up to date.
        for name in ${AENV_BUILD_ARCHITECTURES:-} "$(uname -m)"; do
            grep -qsx "$name" "$venv/architectures" || echo "$name" >>"$venv/architectures"
        done
        AENV_BUILD_ARCHITECTURES=$(<"$venv/architectures")
        export AENV_BUILD_ARCHITECTURES
        cat pyproject.toml hatch_build.py native/*/* console/*.json "$venv/architectures" \
            console/src/{*/*,*.css,*.tsx,!(*.d).ts} | once agentenv install_agentenv
        # As pip does for what it copies. Root writes no byte code here, and would compile it all
        # at every start.
        "$venv/bin/python" -m compileall -qq src >&2 || true
    ) 9<"$root/scripts"
}

prepare_for_tests() {
    [ -z "$prefix" ] || fail "this needs root or sudo; scripts/run and scripts/test --quick do not"
    require_room "running the tests on real VMs" 3072 6144 "${TMPDIR:-/tmp}"
    prepare ip=iproute2 unshare=util-linux umoci=umoci skopeo=skopeo \
        htpasswd=apache2-utils openssl=openssl "$@"
    compgen -G '/usr/lib/postgresql/*/bin/postgres' >/dev/null || install_packages postgresql
    # Up to version 7, QEMU's own package has it.
    [ -x /usr/lib/qemu/virtiofsd ] || need /usr/libexec/virtiofsd=virtiofsd
}
