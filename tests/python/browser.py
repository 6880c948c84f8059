"""Pages in headless Chromium, served from loopback."""

import contextlib
import functools
import http.server
import os
import subprocess
import tempfile
import threading

from support import needs


class _QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        self.server.requests.append(self.path)


@contextlib.contextmanager
def serving(folder):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_QuietHandler, directory=folder))
    server.requests = []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}", server.requests
    finally:
        server.shutdown()
        server.server_close()


def chromium(url, *options):
    """The page's DOM once its scripts have run."""
    needs("chromium")
    quiet = "gpu quic background-networking component-update sync"
    flags = ["--headless", "--no-first-run", "--virtual-time-budget=20000", *(f"--disable-{f}" for f in quiet.split())]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", *(["--no-sandbox"] * (os.geteuid() == 0))]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = ["chromium", *flags, f"--user-data-dir={profile}", *(options or ["--dump-dom"]), url]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
