# Stand-ins for the few commands of the manual that would download things, or run these tests again.
# test_packaging.py does a real install, and follows the tutorial in it.

python3.15() { [ "$*" = "-m venv .venv" ] && [ -e .venv/bin/activate ]; }

bin/test() { [ -x "$CLONE/bin/test" ]; }

npm() { [ "$1" = install ] && ln -s "$CLONE/tests/ecosystem/js/node_modules" . && [ -d "node_modules/$2" ]; }

# Checks that the packages are installed already, and that the extras exist.
pip() {
    [ "$1" = install ] && shift && python -c '
import sys
from importlib.metadata import metadata

for wanted in sys.argv[1:]:
    name, *extras = wanted.replace("/path/to/clone", "supervisord-lite").replace("[", ",").strip("]").split(",")
    assert set(extras) <= set(metadata(name).get_all("Provides-Extra", [])), wanted
' "$@"
}
