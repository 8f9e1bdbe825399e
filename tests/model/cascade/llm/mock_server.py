"""An OpenAI-compatible chat server that answers as a test tells it to."""

import asyncio
import contextlib
import json
import re

KEY = "sk-open-sesame"
DONE = b"data: [DONE]\n\n"


def delta(finish_reason=None, **fields):
    return f"data: {json.dumps({'choices': [{'delta': fields, 'finish_reason': finish_reason}]})}\n\n".encode()


class Server:
    """Like llama.cpp, it lists its models for anyone, and checks the key only for completions."""

    def __init__(self):
        self.listing = {"data": [{"id": "small:latest"}, {"id": "large", "max_model_len": 2048}]}
        self.key = None
        self.status, self.body = 200, delta(content="Yes.") + DONE
        self.then_repeat = None  # sent again and again after the body, until the client hangs up
        self.respond = lambda request: (self.status, self.body)
        self.headers = ""
        self.pages = {}  # by path
        self.requests = []
        self.hung_up = asyncio.Event()

    async def handle(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            length = re.search(r"content-length: (\d+)", head, re.IGNORECASE)
            request = json.loads(await reader.readexactly(int(length[1]))) if length else None
            status, body = self.answer(head, request)
            writer.write(f"HTTP/1.1 {status} -\r\nConnection: close\r\n{self.headers}\r\n".encode() + body)
            if request and self.then_repeat is not None:
                while not reader.at_eof() and not writer.is_closing():
                    writer.write(self.then_repeat)
                    await asyncio.sleep(0.002)
                self.hung_up.set()

    def answer(self, head, request):
        if head.startswith("GET /v1/models "):
            return 200, json.dumps(self.listing).encode()
        if page := self.pages.get(head.split()[1]):
            return 200, json.dumps(page).encode()
        if not head.startswith("POST /v1/chat/completions "):
            return 404, b"<html>"
        if self.key and f"Bearer {self.key}\r\n" not in head:
            return 401, json.dumps({"error": {"message": f"Bad key in {head}"}}).encode()
        self.requests.append(request)
        return self.respond(request)


def streamed(*texts, finish_reason="stop", prompt_tokens=None):
    usage = f"data: {json.dumps({'choices': [], 'usage': {'prompt_tokens': prompt_tokens}})}\n\n".encode()
    return 200, b"".join(delta(content=text) for text in texts) + delta(finish_reason) + usage + DONE


def refusal(message, status=400, **fields):
    return status, json.dumps({"error": {"message": message, **fields}}).encode()
