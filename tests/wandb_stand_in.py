"""As much of a W&B server, on the loopback address, as it takes to open a run, to resume it and to stream its rows."""

import gzip
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class StandIn(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.requests = 0
        self.rows = []  # of its one run
        self.room = float("inf")  # rows that it keeps; it acknowledges the rest, and loses them
        self.run = None

    def answer(self, query, variables):
        project = {"id": "p", "name": "perdure", "entity": {"id": "e", "name": "lab"}}
        if "upsertBucket" in query:
            self.run = {
                "id": "r",
                "name": variables.get("name") or self.run["name"],
                "project": project,
                "config": "{}",
            }
            return {"upsertBucket": {"bucket": self.run, "inserted": True}}
        if "RunResumeStatus" in query:
            tail = {
                "historyLineCount": len(self.rows),
                "historyTail": json.dumps(list(map(json.dumps, self.rows[-1:]))),
            }
            rest = {"summaryMetrics": "{}", "eventsTail": "[]", "logLineCount": 0, "eventsLineCount": 0, "tags": []}
            return {"model": project | {"bucket": self.run and self.run | tail | rest | {"wandbConfig": '{"t": 1}'}}}
        if "createRunFiles" in query:
            files = [
                {"name": name, "uploadUrl": f"http://127.0.0.1:{self.server_port}/"} for name in variables["files"]
            ]
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        if "createArtifact(" in query:  # a table, which it says it has already
            return {"createArtifact": {"artifact": {"id": "a", "state": "COMMITTED", "artifactSequence": {}}}}
        if "viewer" not in query:
            return {"project": None}
        return {"viewer": {"id": "u", "entity": "lab", "username": "lab", "flags": "{}", "teams": {"edges": []}}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, content = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content)
        server.requests += 1
        for line in (body.get("files") or {}).get("wandb-history.jsonl", {}).get("content", ()):
            if len(server.rows) < server.room:
                server.rows.append(json.loads(line))
        self._send({"data": server.answer(body["query"], body.get("variables") or {})} if "query" in body else {})

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self._send({})

    def _send(self, answer):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass
