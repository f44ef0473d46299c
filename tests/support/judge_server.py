"""An OpenAI-compatible judge on loopback, whose every answer a test can choose."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def reply(text):
    return 200, {}, json.dumps({"choices": [{"message": {"role": "assistant", "content": text}}]})


class JudgeServer(ThreadingHTTPServer):
    def __init__(self, answer):
        """`answer(prompt)` returns a status, headers and a body, or None to drop the connection."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.url = answer, f"http://127.0.0.1:{self.server_port}/v1"
        self.calls, self.at_once, self.most_at_once = [], 0, 0
        self.mutex, self.closing = threading.Lock(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def prompts(self, status=200):
        return [call["prompt"] for call in self.calls if call.get("status") == status]

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        call = {"path": self.path, "body": body, "prompt": body["messages"][-1]["content"]}
        call |= {"key": self.headers["Authorization"], "at": time.monotonic()}
        with server.mutex:
            server.calls.append(call)
            server.at_once += 1
            server.most_at_once = max(server.most_at_once, server.at_once)
        answer = server.answer(call["prompt"])
        with server.mutex:
            server.at_once -= 1
        if answer:
            call["status"], headers, text = answer
            with contextlib.suppress(ConnectionError):
                self.send_response(call["status"])
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(text.encode())
