# Sourced by the other scripts, from the repository's root.

# make_environment FOLDER EXTRAS: a virtual environment with this checkout installed in it.
# pip runs again only if the checkout has moved or its dependencies have changed.
make_environment() {
    local folder=$1 extras=$2 wanted python
    wanted=$({ pwd; echo "$extras"; cat pyproject.toml constraints.txt; } | cksum)
    if [ -x "$folder/bin/python" ] && [ "$(cat "$folder/installed" 2>/dev/null)" = "$wanted" ]; then
        return
    fi
    python=$(find_python)
    echo "Installing ssd-tune and its dependencies in $folder. This takes a few minutes, once." >&2
    if ! "$python" -m venv "$folder"; then
        echo "error: cannot make $folder. On Debian and Ubuntu, install python3-venv." >&2
        exit 2
    fi
    "$folder/bin/python" -m pip install --quiet --constraint constraints.txt --editable ".$extras" >&2
    echo "$wanted" >"$folder/installed"
}

find_python() {
    local name
    for name in python3 python3.13 python3.12 python3.11 python3.14 python; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    echo "error: ssd-tune needs Python 3.11 or later. Install it and put it on PATH." >&2
    exit 2
}
