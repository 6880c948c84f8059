"""Pages in headless Chromium, served from loopback."""

import contextlib
import functools
import http.server
import os
import shutil
import subprocess
import tempfile
import threading

from support import needs

_OFFLINE = [f"--disable-{name}" for name in ("gpu", "quic", "background-networking", "component-update", "sync")]
_OFFLINE += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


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


@contextlib.contextmanager
def driven_chromium():
    """A browser for Playwright to click and type in."""
    from playwright.sync_api import sync_playwright

    needs("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_OFFLINE)


def chromium(url, *options):
    """The page's DOM once its scripts have run."""
    needs("chromium")
    flags = ["--headless", "--no-first-run", "--virtual-time-budget=20000", *_OFFLINE]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = ["chromium", *flags, f"--user-data-dir={profile}", *(options or ["--dump-dom"]), url]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
