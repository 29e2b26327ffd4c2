"""As much of the Hugging Face hub as loading a model or a data set asks for, on the loopback interface."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "1" * 40


class _Handler(BaseHTTPRequestHandler):
    def _answer(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        repository, rest = re.match(r"(?:/api)?(?:/models|/datasets)?/([^/]+(?:/[^/]+)?)(.*)", path).groups()
        files = {file.name: file.read_bytes() for file in self.server.folders.get(repository, {})}
        content = None
        if rest.startswith("/resolve/"):
            content = files.get(rest.split("/", 3)[3])
        elif files and re.fullmatch(r"/(tree|paths-info)/\w+/?", rest):
            listed = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in files.items()]
            content = json.dumps(listed).encode()
        elif files and re.fullmatch(r"(/revision/\w+)?", rest):
            about = {"id": repository, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            content = json.dumps(about).encode()
        self.send_response(404 if content is None else 200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("Content-Length", str(len(content or b"")))
        if content is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        else:
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.end_headers()
        if content and self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = _answer

    def log_message(self, *arguments):
        pass


@contextmanager
def hub(folders):
    """Serves the files of each folder as the repository of that name. Its `requests` are the paths asked for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.folders, server.requests = {name: list(folder.iterdir()) for name, folder in folders.items()}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
