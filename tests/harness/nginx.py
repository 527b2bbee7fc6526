"""A throw-away nginx on a loopback port."""

import contextlib
import shutil
import subprocess

from .support import free_port, need, wait_for

_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    %s
    server { listen 127.0.0.1:%d; %s }
}
"""
_TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


@contextlib.contextmanager
def nginx(folder, locations):
    """Gives its URL."""
    program = need(shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin"), "nginx")
    port, paths = free_port(), "".join(f"{kind}_temp_path {kind};" for kind in _TEMPORARY)
    (folder / "nginx.conf").write_text(_CONFIG % (paths, port, locations))
    with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as server:
        try:
            wait_for((folder / "nginx.pid").exists)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()
