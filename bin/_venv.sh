# Sourced by the launchers, with $root set. `need EXTRAS` makes $venv hold this checkout.

venv=${SUPERVISORD_LITE_VENV:-$root/.venv}

need() {
    stamp="$venv/.installed-${1:-base}"
    if [ -e "$stamp" ] && [ ! "$root/pyproject.toml" -nt "$stamp" ] && [ ! "$root/setup.cfg" -nt "$stamp" ]; then
        return
    fi
    echo "Installing into $venv ..." >&2
    make_venv "$venv"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --editable "$root${1:+[$1]}" >&2
    # An editable install has no bytecode, and with PYTHONDONTWRITEBYTECODE it never would.
    "$venv/bin/python" -m compileall -q "$root/runtime" "$root/supervisor" >&2
    touch "$stamp" "$venv/.installed-base"
}

# Leaves a usable virtualenv alone. One that an older Python made is emptied and made again.
make_venv() {
    if [ ! -x "$1/bin/pip" ] || ! is_supported "$1/bin/python"; then
        python=$(find_python)
        if [ -e "$1/pyvenv.cfg" ]; then
            "$python" -m venv --clear "$1" >&2
        else
            "$python" -m venv "$1" >&2
        fi
    fi
}

is_supported() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null
}

find_python() {
    for python in ${PYTHON:-python3 python3.15}; do
        if is_supported "$python"; then
            echo "$python"
            return
        fi
    done
    echo "supervisord-lite needs Python 3.15 or newer. Install it, or set PYTHON to its path." >&2
    return 1
}
