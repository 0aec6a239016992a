"""The page's server. Only its user may reach it, and it serves only the session's images."""

from __future__ import annotations

import contextlib
import secrets
import socket
import tempfile
import threading
from pathlib import Path
from typing import Any, Iterator, Mapping
from urllib.parse import urlsplit

from flask import Flask, Response, abort, redirect, render_template, request, send_from_directory
from werkzeug.exceptions import HTTPException
from werkzeug.serving import WSGIRequestHandler, make_server

from ...util.data.codecs.picture import BadImage
from ...util.errors import Failure, UserError
from ...util.report.pictures import preview
from .browsing import Filters, Overview
from .editing import Done
from .fit_job import FitJob
from .session import Session, Tile

HOST = "127.0.0.1"
_PAGE = str(Path(__file__).with_name("page"))
_MOST_BYTES, _TILE_SIDE = 1 << 22, 400
#: Browsers show no larger picture.
_LARGEST_SIDE = 16_384
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_REPORT_POLICY = (
    "default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'self'"
)


class Server:
    def __init__(
        self, session: Session, fit: FitJob, port: int, view: Mapping[str, str] | None = None
    ) -> None:
        """`view` is what the page shows first."""
        self.session, self.fit, self.view = session, fit, view or {"kind": "next"}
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
            stop = threading.Event()
            for work in (self.session.watch, self.session.keep_thinking):
                threading.Thread(target=work, args=(stop,), daemon=True).start()
            try:
                yield
            finally:
                stop.set()
                server.shutdown()
                self.fit.stop()
                self.session.table.refresh()  # This also waits for a step that is being written.

    def _guard(self) -> Any:
        # A tunnel may change the port. A name that is not the loopback's is another site's.
        if urlsplit(f"//{request.host}").hostname not in (HOST, "localhost"):
            abort(403, "This server answers only at 127.0.0.1.")
        if request.origin not in (None, f"http://{request.host}"):
            abort(403, "This server answers only its own page.")
        with contextlib.suppress(KeyError):
            self.tickets.remove(request.args.get("ticket", ""))
            return redirect(f"/?token={self.token}")
        # The page's modules import each other by relative paths, so theirs have the token.
        token = (request.view_args or {}).get("token") or request.args.get("token") or ""
        if not secrets.compare_digest(token.encode(), self.token.encode()):
            abort(403, "This address is out of date. Open the one that ipumae label last printed.")
        return None

    def _app(self) -> Flask:
        app = Flask(__name__, static_folder=None, template_folder=_PAGE)
        app.config["MAX_CONTENT_LENGTH"] = _MOST_BYTES
        app.before_request(self._guard)
        app.register_error_handler(Failure, lambda error: _refusal(str(error), 409))
        app.register_error_handler(HTTPException, lambda x: _refusal(x.description, x.code))
        app.register_error_handler(RecursionError, lambda _: _refusal("That is too deep.", 400))

        @app.after_request
        def with_headers(response: Response) -> Response:
            response.headers.update({**_HEADERS, **_own_headers(response)})
            return response

        self._add_files(app)
        self._add_views(app)
        self._add_steps(app)
        return app

    def _answer(self, **more: Any) -> dict[str, Any]:
        return {"server": {**self.session.state(), "fit": self.fit.state()}, **more}

    def _add_files(self, app: Flask) -> None:
        session = self.session

        @app.get("/")
        def page() -> str:
            table = session.table.path
            return render_template("label.html", token=self.token, table=table, view=self.view)

        @app.get("/page/<token>/<name>")
        def part_of_the_page(token: str, name: str) -> Response:
            kind = "text/javascript" if name.endswith(".js") else None
            return send_from_directory(_PAGE, name, mimetype=kind)

        @app.get("/image/<image>")
        def picture(image: str) -> Response:
            pile = session.pile
            side, kind = (_LARGEST_SIDE, "png") if "whole" in request.args else (_TILE_SIDE, "jpeg")
            with contextlib.suppress(BadImage, OSError, KeyError):
                content = pile.samples.without_retry().read(pile.rows_by_id[image])
                return Response(preview(pile.reader, content, side, kind), mimetype=f"image/{kind}")
            abort(404, "There is no such image, or it cannot be read.")

        @app.get("/report")
        def report() -> Response:
            return send_from_directory(self.fit.report.parent, self.fit.report.name)

        @app.get("/table")
        def table_of_every_image() -> Response:
            session.thinker.think()
            with tempfile.TemporaryDirectory() as folder:
                Overview(session, hides_checks=False).write(path := Path(folder, "all.csv"))
                return Response(path.read_bytes(), mimetype="text/csv")

    def _add_views(self, app: Flask) -> None:
        session = self.session
        app.add_url_rule("/state", "state", self._answer)

        @app.get("/batch")
        def batch() -> dict[str, Any]:
            kind = request.args.get("kind")
            if kind == "find":
                found = session.likeliest(request.args["name"])
            elif kind == "like":
                found = session.like(request.args["id"])
            else:
                found = session.checks() if kind == "check" else session.next_batch()
            return self._answer(tiles=[x._asdict() for x in found.tiles], reason=found.reason)

        @app.get("/browse")
        def browse() -> dict[str, Any]:
            filters = Filters(*map(request.args.get, ("name", "status", "source")))
            start = max(0, request.args.get("start", 0, int))
            tiles, total = Overview(session).page(filters, start)
            return self._answer(tiles=tiles, total=total)

    def _add_steps(self, app: Flask) -> None:
        session, editor = self.session, self.session.editor

        def answer(done: Done, **more: Any) -> dict[str, Any]:
            return self._answer(**done._asdict(), **more)

        @app.post("/accept")
        def accept() -> dict[str, Any]:
            tiles = [_tile(x) for x in _field("tiles", list)]
            name, sought = (_optional(x, str, request.get_json()) for x in ("request", "sought"))
            return answer(session.accept(tiles, name or "", sought))

        @app.post("/add")
        def add() -> dict[str, Any]:
            done, names = editor.add(list(map(str, _field("names", list))))
            return answer(done, names=names)

        steps: dict[str, Any] = {
            "undo": lambda: answer(editor.undo(_field("step", int))),
            "rename": lambda: answer(editor.rename(_field("old", str), _field("new", str))),
            "delete": lambda: answer(editor.delete(_field("name", str))),
            "take_out": lambda: answer(editor.take_out()),
        }
        for name, step in steps.items():
            app.add_url_rule(f"/{name}", name, step, methods=["POST"])

        @app.post("/<any(copies, keep, fit, stop_fit):wish>")
        def wished(wish: str) -> dict[str, Any]:
            if wish == "copies":
                session.takes_copies = True
            elif wish == "keep":
                session.table.put_back = None
            elif wish == "fit":
                with session.table.editing():  # The fit reads what the user has seen.
                    self.fit.start()
            else:
                self.fit.stop()
            return self._answer()


def _own_headers(response: Response) -> dict[str, str]:
    if request.endpoint == "report":
        return {"Content-Security-Policy": _REPORT_POLICY, "Cache-Control": "no-store"}
    is_kept = request.endpoint == "picture" and response.status_code == 200
    return {"Cache-Control": "private, max-age=600" if is_kept else "no-store"}


def _refusal(text: str | None, code: int | None) -> Any:
    """A person who opens an address gets a page, and the page's script gets JSON."""
    if request.accept_mimetypes.best == "text/html":
        return render_template("refusal.html", text=text), code
    return {"error": text}, code


def _field(name: str, kind: type, record: Any = None) -> Any:
    record = request.get_json() if record is None else record
    if not (isinstance(record, dict) and isinstance(record.get(name), kind)):
        abort(400, f"The request lacks {name}.")
    return record[name]


def _optional(name: str, kind: type, record: Mapping[str, Any]) -> Any:
    return None if record.get(name) is None else _field(name, kind, record)


def _tile(record: Any) -> Tile:
    image = _field("id", str, record or {})
    lists = (_optional(name, list, record) for name in ("before", "label", "suggested"))
    before, label, suggested = (None if x is None else tuple(map(str, x)) for x in lists)
    return Tile(image, "", before, label, bool(record.get("is_random")), suggested)


class _Silent(WSGIRequestHandler):
    """Its log would show the token."""

    timeout = 30

    def log(self, *_: Any) -> None:
        pass
