#!/usr/bin/env bash
# Builds a virtual environment whose Python is Debian's for aarch64, run by QEMU's user-mode
# emulator. It needs no root, and changes nothing outside the folder that is its one argument.
set -euo pipefail

venv=$(realpath -m "$1")
root=$venv/root
for program in qemu-aarch64-static apt-get dpkg; do
    if ! command -v "$program" > /dev/null; then
        echo "$program is missing: this needs Debian, with its package qemu-user-static" >&2
        exit 1
    fi
done

# With an empty list of installed packages, APT fetches everything that Python depends on.
mkdir -p "$venv"/{bin,apt/lists/partial,apt/archives/partial} "$root"
apt=(
    apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oDebug::NoLocking=1
    -oDir::State::Lists="$venv/apt/lists" -oDir::State::status=/dev/null -oDir::Cache="$venv/apt"
)
"${apt[@]}" update
"${apt[@]}" install -y --download-only --no-install-recommends python3 libstdc++6 libgomp1
for package in "$venv"/apt/archives/*.deb; do
    dpkg --extract "$package" "$root"
done

[ -e "$root/lib" ] || ln -s usr/lib "$root/lib"  # From Debian 13 on, the loader is in /usr.

# `-0` makes `sys.executable` this wrapper, so that the tests' subprocesses are emulated too.
echo "home = $root/usr/bin" > "$venv/pyvenv.cfg"
cat > "$venv/bin/python" << END
#!/bin/sh
exec qemu-aarch64-static -cpu neoverse-n1 -L "$root" -0 "\$0" "$root/usr/bin/python3" "\$@"
END
chmod +x "$venv/bin/python"
