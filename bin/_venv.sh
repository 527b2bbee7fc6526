# Sourced by the launchers, with $root set. `need EXTRAS` makes $venv hold this checkout.

venv=${SUPERVISORD_LITE_VENV:-$root/.venv}

need() {
    stamp="$venv/.installed-${1:-base}"
    if [ -e "$stamp" ] && [ ! "$root/pyproject.toml" -nt "$stamp" ] && [ ! "$root/setup.cfg" -nt "$stamp" ]; then
        return
    fi
    echo "Installing into $venv ..." >&2
    [ -x "$venv/bin/pip" ] || "$(find_python)" -m venv "$venv" >&2
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --editable "$root${1:+[$1]}" >&2
    # An editable install has no bytecode, and with PYTHONDONTWRITEBYTECODE it never would.
    "$venv/bin/python" -m compileall -q "$root/runtime" "$root/supervisor" >&2
    touch "$stamp" "$venv/.installed-base"
}

find_python() {
    for python in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$python"
            return
        fi
    done
    echo "supervisord-lite needs Python 3.11 or newer. Install it, or set PYTHON to its path." >&2
    echo false
}
