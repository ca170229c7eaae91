"""Serves a review's page on loopback."""

import contextlib
import http.server
import io
import json
import re
import threading
from collections.abc import Callable, Mapping
from typing import Self

import pydantic
from PIL import Image

from estimator_cls.errors import InputError, RunError
from estimator_cls.reviewing.session import Asking, Change, Session
from estimator_cls.support.scripted_page import scripted_page

__all__ = ["Review"]

_OUR_HOSTS = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?", re.IGNORECASE)
_PICTURE = re.compile(r"/(small|large|heat)/(\w+)")
_SIDES = {"small": 320, "large": 1600}
_OTHER_TABLE = "Another table is under review now. Reload for it, or run the earlier command again."
_MOST_BODY_BYTES = 4 * 2**20
_CHANGES = pydantic.TypeAdapter(list[Change])


class _Handler(http.server.BaseHTTPRequestHandler):
    server: "_Listener"
    timeout = 30

    def log_message(self, format: str, *arguments: object) -> None:
        pass

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # A page that moves on drops its pictures.
            super().handle()

    def do_GET(self) -> None:
        if not self._is_from_our_page(is_write=False):
            return
        if self.path == "/":
            page, policy = scripted_page(__package__)
            page = page.replace("REVIEW_KEY", self.server.session.key)
            self._send(200, "text/html", page.encode(), {"Content-Security-Policy": policy})
            return
        session, found = self.server.session, _PICTURE.fullmatch(self.path)
        try:
            kind, photo_id = found.groups() if found else ("small", "")
            is_heat = kind == "heat"
            picture = (
                session.heat_map(photo_id) if is_heat else session.picture(photo_id, _SIDES[kind])
            )
        except (KeyError, InputError, RunError):
            self._send_json(404, {"error": "There is no such picture."})
        else:
            self._send(200, "image/jpeg", _as_jpeg(picture))

    def do_POST(self) -> None:
        if not self._is_from_our_page(is_write=True):
            return
        session, length = self.server.session, self.headers.get("Content-Length", "")
        if not length.isdecimal() or int(length) > _MOST_BODY_BYTES:
            self._send_json(413, {"error": "The request is too large."})
            return
        body = self.rfile.read(int(length))
        reply: Mapping[str, object]
        try:
            if self.headers.get("Review", session.key) != session.key:
                status, reply = 503, {"error": _OTHER_TABLE}
            elif self.path == "/questions":
                status, reply = 200, session.ask(Asking.model_validate_json(body))
            elif self.path == "/answers":
                status, reply = 200, {"outdated": session.save(_CHANGES.validate_json(body))}
            else:
                status, reply = 404, {"error": "There is no such page."}
        except (InputError, pydantic.ValidationError) as error:
            status, reply = 400, {"error": str(error)}
        except OSError as error:  # The page keeps the answers, and tries again.
            status, reply = 503, {"error": f"{session.table.file}: {error.strerror}."}
        self._send_json(status, reply)

    def _is_from_our_page(self, is_write: bool) -> bool:
        """Refuse other sites, even one whose name has been made to lead to this machine."""
        host = self.headers.get("Host", "")
        has_our_origin = self.headers.get("Origin", f"http://{host}") == f"http://{host}"
        # A browser sends this type to another origin only with that origin's leave.
        is_json = self.headers.get_content_type() == "application/json"
        if _OUR_HOSTS.fullmatch(host) and has_our_origin and (is_json or not is_write):
            return True
        self._send_json(403, {"error": "Only the review's own page may ask that."})
        return False

    def _send_json(self, status: int, reply: Mapping[str, object]) -> None:
        self._send(status, "application/json", json.dumps(reply).encode())

    def _send(
        self, status: int, kind: str, body: bytes, headers: Mapping[str, str] | None = None
    ) -> None:
        self.send_response(status)
        usual = {
            "Content-Type": kind,
            "Content-Length": str(len(body)),
            "Cache-Control": "private, max-age=60" if kind == "image/jpeg" else "no-store",
            "Cross-Origin-Resource-Policy": "same-origin",
            "X-Frame-Options": "DENY",
        }
        for name, value in {**usual, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


def _as_jpeg(picture: Image.Image) -> bytes:
    buffer = io.BytesIO()
    picture.info.clear()
    picture.save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


class _Listener(http.server.ThreadingHTTPServer):
    session: Session
    request_queue_size = 64


class Review:
    """A review's page, which is served on background threads until `stop`, or in a `with`.

    Attributes:
        url: The address to open.
    """

    def __init__(self, port: int, open_session: Callable[[], Session]) -> None:
        try:  # First, since the session takes a while.
            listener = _Listener(("127.0.0.1", port), _Handler)
        except OSError as error:
            message = f"Cannot listen on 127.0.0.1:{port}: {error.strerror}. Choose another --port."
            raise InputError(message) from error
        self.url = f"http://127.0.0.1:{listener.server_port}/"
        with contextlib.ExitStack() as stack:
            stack.enter_context(listener)
            listener.session = open_session()
            stack.callback(listener.session.embedder.stop)
            threading.Thread(target=listener.serve_forever, name="review", daemon=True).start()
            stack.callback(listener.shutdown)
            self._running = stack.pop_all()

    def stop(self) -> None:
        """Close the port. Every answer that the page has shown as saved is in the table."""
        self._running.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<Review: {self.url}>"
