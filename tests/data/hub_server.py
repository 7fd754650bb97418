"""As much of the Hugging Face Hub's dataset API as its clients use, on loopback, with faults on request."""

import hashlib
import json
import posixpath
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # (repository, branch or commit): (commit, {name: content})
        self.faults = iter(())  # one for each ranged read: None, "drop", "cut" or an HTTP status
        self.served = []  # (name, bytes) of each ranged read

    def publish(self, repo, files, branch="main"):
        commit = hashlib.sha1(repr((repo, files)).encode()).hexdigest()
        self.revisions[repo, branch] = self.revisions[repo, commit] = commit, files
        return repo


def _entries(files):
    folders = {name[: slash.start()] for name in files for slash in re.finditer("/", name)}
    return [{"type": "directory", "path": name, "oid": "0"} for name in sorted(folders)] + [
        {
            "type": "file",
            "path": name,
            "size": len(content),
            "oid": hashlib.sha1(content).hexdigest(),
        }
        for name, content in files.items()
    ]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, status, body=b"", headers=(), cut=False):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def answer(self):
        url, revisions = urlsplit(self.path), self.server.revisions
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        route = re.fullmatch(
            r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", unquote(url.path)
        )
        if not route or (route[1], "main") not in revisions:
            return self.send(404, headers={"X-Error-Code": "RepoNotFound"})
        repo, action, revision, path = route.groups()
        if (repo, revision or "main") not in revisions:
            return self.send(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit, files = revisions[repo, revision or "main"]
        if action in (None, "revision"):
            return self.send(200, {"id": repo, "sha": commit})
        if action == "paths-info":
            return self.send(
                200, [each for each in _entries(files) if each["path"] in form["paths"]]
            )
        if action == "tree":
            under = [
                each for each in _entries(files) if not path or each["path"].startswith(path + "/")
            ]
            deep = "recursive=true" in url.query.lower()
            if under:
                return self.send(
                    200, [each for each in under if deep or posixpath.dirname(each["path"]) == path]
                )
        if path not in files:
            return self.send(
                404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            )
        content, wanted = (
            files[path],
            re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")),
        )
        if not wanted:
            return self.send(
                200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}
            )
        if action == "resolve":  # the real one hands large files over to other servers
            return self.send(
                302, headers={"Location": self.server.url + self.path.replace("/resolve/", "/cdn/")}
            )
        fault, body = next(self.server.faults, None), content[int(wanted[1]) : int(wanted[2]) + 1]
        self.server.served.append((path, len(body)))
        if fault != "drop":
            self.send(fault if isinstance(fault, int) else 206, body, cut=fault == "cut")

    do_GET = do_HEAD = do_POST = answer
