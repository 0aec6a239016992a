"""Addresses, against a server on loopback; and telling hub names from mistyped paths."""

from __future__ import annotations

import contextlib
import http.server
import shutil
import ssl
import subprocess
import threading
import types
from unittest import mock

import huggingface_hub
import pytest
from support import ipumae, summary
from support.fits import HEADS_ONLY, board, write_faint
from support.weights import same_tensors, small, transformers_model

from ipumae.core.weights import load_weights, remote, save_weights
from ipumae.util.errors import UserError


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    return tmp_path / "cache" / "ipumae" / "weights"


@contextlib.contextmanager
def serving(tmp_path, context=None):
    save_weights(tmp_path / "w", small())
    body, requests = (tmp_path / "w").read_bytes(), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            route = self.path.partition("?")[0]
            requests.append(route)
            content = b"<html>Sign in</html>" if route == "/page" else body
            self.send_response({"/absent": 404, "/moved": 302, "/ftp": 302}.get(route, 200))
            self.send_header("Location", "ftp://127.0.0.1/w" if route == "/ftp" else "/w")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(content[:100] if route == "/cut" else content)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http{'s' if context else ''}://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the test's certificate")
def test_an_https_address_is_verified_and_downloaded_once(tmp_path, monkeypatch):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    make += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(make.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    with serving(tmp_path, context) as (site, requests):
        with pytest.raises(UserError, match="CERTIFICATE_VERIFY_FAILED"):
            load_weights(f"{site}/moved")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        for _ in range(2):
            assert same_tensors(load_weights(f"{site}/moved").tensors, small().tensors)
    assert requests == ["/moved", "/w"]


@pytest.mark.parametrize(
    ("route", "message"),
    [("absent", "404"), ("cut", "closed at 100"), ("page", "web page"), ("ftp", "not an https")],
)
def test_a_failed_download_is_explained_and_not_cached(tmp_path, cache, route, message):
    with serving(tmp_path) as (site, _), pytest.raises(UserError, match=message) as caught:
        load_weights(f"{site}/{route}?token=hunter2")
    assert "hunter2" not in str(caught.value)
    assert not list(cache.glob("*"))


@pytest.mark.parametrize(
    "typo", ["runs/tiny", "out/tinny", "elsewhere/model.safetensors", "./a/b", "a/b/c", "tinny"]
)
def test_a_mistyped_path_never_asks_the_hub(tmp_path, monkeypatch, typo):
    (tmp_path / "out" / "tiny").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(remote, "hub_files", lambda _: pytest.fail("the hub was asked"))
    hint = r"Did you mean out/tiny\?" if typo == "out/tinny" else ""
    with pytest.raises(UserError, match=f"there is no file or folder .*{hint}"):
        load_weights(typo)


def test_a_silent_hub_is_given_up_on(monkeypatch):
    done = threading.Event()
    monkeypatch.setattr(remote, "HUB_PATIENCE_S", 0.01)
    monkeypatch.setattr(remote, "_silent_until", {})
    asking = mock.Mock(side_effect=lambda *_, **__: done.wait())
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", asking)
    try:
        for _ in range(3):
            with pytest.raises(UserError, match=r"not a file or folder here.*no answer"):
                load_weights("nobody/nothing")
    finally:
        done.set()
    assert asking.call_count <= 1


def test_a_repository_with_no_configuration_is_not_called_a_misspelling(monkeypatch):
    absent = type("RemoteEntryNotFoundError", (Exception,), {})
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", mock.Mock(side_effect=absent))
    with pytest.raises(UserError, match=r"is on the Hugging Face hub, but has no config\.json"):
        load_weights("nobody/checkpoints")


def test_only_a_404_or_the_record_of_one_means_that_a_file_is_absent(tmp_path, monkeypatch, caplog):
    repository, commit = tmp_path / "hub" / "models--nobody--vit", "0" * 40
    transformers_model("ViTModel").save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(
        huggingface_hub, "get_hf_file_metadata", mock.Mock(side_effect=OSError("no answer"))
    )
    with pytest.raises(UserError, match=r"cannot get preprocessor_config\.json.*no answer"):
        load_weights("nobody/vit")

    download = huggingface_hub.hf_hub_download

    def answering(status):
        def fetch(repository, name, **options):
            if name != "preprocessor_config.json":
                return download(repository, name, **options)
            cause = OSError("refused")
            cause.response = types.SimpleNamespace(status_code=status)
            raise FileNotFoundError(name) from cause

        return mock.patch.object(huggingface_hub, "hf_hub_download", fetch)

    with answering(503), pytest.raises(UserError, match="cannot get"):
        load_weights("nobody/vit")
    with answering(404):
        assert load_weights("nobody/vit").spec.flat.mean == (0.5,) * 3

    (repository / ".no_exist" / commit).mkdir(parents=True)
    (repository / ".no_exist" / commit / "preprocessor_config.json").touch()
    assert load_weights("nobody/vit").spec.flat.mean == (0.5,) * 3
    assert "no centre crop" in caplog.text


def test_one_refusal_for_too_many_requests_is_left_to_the_clients_retries(monkeypatch):
    def busy(*_, **__):
        error = OSError("429 Client Error")
        error.response = types.SimpleNamespace(status_code=429)
        raise error

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", busy)
    with mock.patch.object(huggingface_hub, "hf_hub_download", return_value="found") as download:
        assert remote.hub_files("nobody/vit")("config.json").name == "found"
    assert not any(call[1]["local_files_only"] for call in download.call_args_list)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", busy)
    with pytest.raises(UserError, match=r"too many requests.*Try again"):
        load_weights("nobody/vit")


def test_a_gated_repository_says_what_to_do(monkeypatch):
    def gated(*_, **__):
        raise type("GatedRepoError", (OSError,), {})("403 Client Error")

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", gated)
    with pytest.raises(UserError, match=r"accept its terms.*login"):
        load_weights("nobody/vit")


def test_a_fit_does_not_remember_a_start_that_was_not_to_be_had(tmp_path, monkeypatch):
    data = write_faint(tmp_path / "data", {"a": 8, "b": 8})
    with serving(tmp_path) as (site, _):
        monkeypatch.setattr("ipumae.core.fit.starts.PUBLISHED", (f"{site}/w",))
        command = ("fit", "--data_path", data, "--output", tmp_path / "run", *HEADS_ONLY)
        with mock.patch("urllib.request.OpenerDirector.open", side_effect=OSError("429")):
            assert ipumae(*command) == 0 and summary(tmp_path / "run")["unavailable"] == ["w"]
        assert ipumae(*command) == 0 and "w-probe" in board(summary(tmp_path / "run"))


@pytest.mark.parametrize(
    "command",
    [
        "fit --weights {w} --data_path {data} --epochs 1 --time_limit 9h --output {out}/run",
        "finetune --finetune {w} --teacher {w} --data_path {data} --max_steps 1 --output {out}/run",
        "finetune --eval --resume {w} --data_path {data} --output {out}/run",
        "pretrain --teacher {w} --model cnn --data_path {data} --max_steps 1 --output {out}/run",
        "predict --weights {w} --data_path {data} --output {out}/p.csv",
        "embed --weights {w} --data_path {data} --output {out}/e.npz",
        "review --weights {w} --data_path {data} --output {out}/review",
        "export --weights {w} --format timm --output {out}/timm",
        "compare --weights {w} --data_path {data} --epochs 1 --rates 1e-3 --seeds 0 --output {out}",
    ],
    ids=lambda text: text[:15],
)
def test_an_addresss_token_reaches_no_file_and_no_log(command, tmp_path, capsys):
    data = write_faint(
        tmp_path / "data", dict.fromkeys("xy" if "fit" in command else small().spec.classes, 8)
    )
    (out := tmp_path / "out").mkdir()
    with serving(tmp_path) as (site, _):
        words = command.format(w=f"{site}/w?token=hunter2", data=data, out=out).split()
        assert ipumae(*words) == 0
    files = [path for path in out.rglob("*") if path.is_file()]
    assert files and not [path for path in files if b"hunter2" in path.read_bytes()]
    assert "hunter2" not in "".join(capsys.readouterr())
