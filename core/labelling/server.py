"""The page's server. Only its user may reach it, and it serves only the session's images."""

from __future__ import annotations

import contextlib
import secrets
import socket
import threading
from pathlib import Path
from typing import Any, Iterator
from urllib.parse import urlsplit

from flask import Flask, Response, abort, redirect, render_template, request
from werkzeug.exceptions import HTTPException
from werkzeug.serving import WSGIRequestHandler, make_server

from ...util.data.codecs.picture import BadImage
from ...util.data.images.reader import Reader
from ...util.errors import UserError
from ...util.report.pictures import preview
from .session import Session, Tile

HOST = "127.0.0.1"
_PAGE = str(Path(__file__).with_name("page"))
_MOST_BYTES, _TILE_SIDE, _LARGE_SIDE = 1 << 18, 400, 1600
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Server:
    def __init__(self, session: Session, reader: Reader, command: str, port: int) -> None:
        """`command` is the fit that the page ends with."""
        self.session, self.reader, self.command = session, reader, command
        self.token = secrets.token_urlsafe(24)
        #: Other users can read a browser's command line, so its address works only once.
        self.tickets = {secrets.token_urlsafe(24)}
        try:
            self.socket = socket.create_server((HOST, port))
        except OSError as error:
            raise UserError(
                f"cannot listen on port {port}: {error}. Pass another --port."
            ) from None
        self.port = self.socket.getsockname()[1]
        self.address = f"http://{HOST}:{self.port}/?token={self.token}"
        self.ticket_address = f"http://{HOST}:{self.port}/?ticket={min(self.tickets)}"

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self.socket:
            options: Any = {"request_handler": _Silent, "fd": self.socket.fileno()}
            server = make_server(HOST, self.port, self._app(), threaded=True, **options)
            threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
            try:
                yield
            finally:
                server.shutdown()
                with self.session.lock:  # A batch that is being written is finished.
                    pass

    def _guard(self) -> Any:
        # A tunnel may change the port. A name that is not the loopback's is another site's.
        if urlsplit(f"//{request.host}").hostname not in (HOST, "localhost"):
            abort(403, "This server answers only at 127.0.0.1.")
        if request.origin not in (None, f"http://{request.host}"):
            abort(403, "This server answers only its own page.")
        with contextlib.suppress(KeyError):
            self.tickets.remove(request.args.get("ticket", ""))
            return redirect(f"/?token={self.token}")
        if not secrets.compare_digest(request.args.get("token", "").encode(), self.token.encode()):
            abort(403, "Open the whole address that ipumae label printed, with its token.")
        return None

    def _app(self) -> Flask:
        app, session = Flask(__name__, "/page", _PAGE, template_folder=_PAGE), self.session
        app.config["MAX_CONTENT_LENGTH"] = _MOST_BYTES
        app.before_request(self._guard)
        app.register_error_handler(UserError, lambda error: ({"error": str(error)}, 409))
        app.register_error_handler(HTTPException, lambda x: ({"error": x.description}, x.code))

        @app.after_request
        def with_headers(response: Response) -> Response:
            response.headers.update(_HEADERS)
            return response

        def answer(tiles: Any = (), **more: Any) -> dict[str, Any]:
            return {**session.state(), "tiles": [x._asdict() for x in tiles], **more}

        @app.get("/")
        def page() -> str:
            table = session.table.path.name
            return render_template(
                "label.html", token=self.token, command=self.command, table=table
            )

        @app.get("/image/<int:number>")
        def image(number: int) -> Response:
            side = _LARGE_SIDE if "large" in request.args else _TILE_SIDE
            with contextlib.suppress(BadImage, OSError):
                if number < len(session.samples):
                    picture = preview(self.reader, session.samples.read(number), side)
                    return Response(picture, mimetype="image/jpeg")
            abort(404, "There is no such image, or it cannot be read.")

        app.add_url_rule("/state", view_func=session.state)
        app.add_url_rule("/progress", view_func=session.progress)

        @app.get("/batch")
        def batch() -> dict[str, Any]:
            tiles, reason = session.next_batch()
            return answer(tiles, reason=reason)

        @app.get("/class")
        def of_class() -> dict[str, Any]:
            return answer(session.of_class(request.args["name"], request.args.get("start", 0, int)))

        @app.get("/doubted")
        def doubted() -> dict[str, Any]:
            found = session.doubted()
            return answer([tile for tile, _ in found], others=[other for _, other in found])

        @app.post("/accept")
        def accept() -> dict[str, Any]:
            return answer(refused=session.accept([_tile(x) for x in _field("tiles", list)]))

        @app.post("/undo")
        def undo() -> dict[str, Any]:
            return answer(session.undo())

        @app.post("/add")
        def add() -> dict[str, Any]:
            return answer(name=session.add_class(_field("name", str)))

        @app.post("/rename")
        def rename() -> dict[str, Any]:
            return answer(name=session.rename(_field("old", str), _field("new", str)))

        @app.post("/copies")
        def take_copies() -> dict[str, Any]:
            session.takes_copies = True
            return answer()

        return app


def _field(name: str, kind: type, record: Any = None) -> Any:
    record = request.get_json() if record is None else record
    if not (isinstance(record, dict) and isinstance(record.get(name), kind)):
        abort(400, f"The request lacks {name}.")
    return record[name]


def _tile(record: Any) -> Tile:
    number = _field("id", int, record or {})
    before, label = (
        None if record.get(name) is None else tuple(map(str, _field(name, list, record)))
        for name in ("before", "label")
    )
    return Tile(number, str(record.get("name")), before, label, bool(record.get("is_random")))


class _Silent(WSGIRequestHandler):
    """Its log would show the token."""

    timeout = 30

    def log(self, *_: Any) -> None:
        pass
