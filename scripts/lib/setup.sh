# Shared by the scripts: installs what is missing, and builds. Prints on standard error alone.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
build=$root/build
cache=${XDG_CACHE_HOME:-$HOME/.cache}/shardwire
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(OMP_NUM_THREADS='' nproc)}

# An entry is a Debian package, or COMMAND:PACKAGE where the command may come from anywhere.
library_packages=(
  c++:g++ cmake:cmake ninja:ninja-build pkg-config:pkg-config
  libhwy-dev nlohmann-json3-dev libxxhash-dev libsodium-dev libhwloc-dev libucx-dev
)
build_packages=("${library_packages[@]}" libcli11-dev libgtest-dev librapidcheck-dev)
test_packages=(
  python3:python3 git:git ip:iproute2 netbase ca-certificates clang++:clang libclang-rt-dev
  openmpi-bin libopenmpi-dev mpich libmpich-dev
)

say() { echo "$(basename "$0"): $*" >&2; }

is_installed() {
  case $1 in
    *:*) command -v "${1%:*}" >/dev/null ;;
    *) [[ $(dpkg-query -W -f='${db:Status-Status}' "$1" 2>/dev/null) == installed* ]] ;;
  esac
}

# A package that can't be installed is not an error yet: it may be optional, or be here in some
# other form. CMake names whatever it really lacks.
install_packages() {
  local entry missing=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
  if ! command -v apt-get >/dev/null; then
    say "this is not Debian or Ubuntu, so nothing is installed; see docs/how-to/install.md"
    return
  fi
  for entry in "$@"; do
    is_installed "$entry" || missing+=("${entry#*:}")
  done
  ((${#missing[@]} > 0)) || return 0

  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      say "going on without these packages, which only root can install: ${missing[*]}"
      return
    fi
    apt=(sudo "${apt[@]}")
  fi
  say "installing with ${apt[0]/env/apt-get}: ${missing[*]}"
  "${apt[@]}" update </dev/null >&2 || true
  apt+=(install -y --no-install-recommends)
  if "${apt[@]}" "${missing[@]}" </dev/null >&2; then return; fi
  # One package that this release lacks makes apt-get install none.
  for entry in "${missing[@]}"; do
    "${apt[@]}" "$entry" </dev/null >&2 || say "going on, though $entry could not be installed"
  done
}

# Configures the build folder with the given options, and keeps the choices of an earlier configuration.
configure() {
  local generator=()
  if [[ ! -f $build/CMakeCache.txt ]] && command -v ninja >/dev/null; then generator=(-G Ninja); fi
  cmake -S "$root" -B "$build" "${generator[@]}" "$@" >&2
}
