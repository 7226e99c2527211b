"""A model behind HTTP: listening, the worker processes, and stopping."""

import hashlib
import logging
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from slp_lightning.errors import InputError
from slp_lightning.preprocessing import columns
from slp_lightning.preprocessing.privacy import KEPT_ROWS_NOTE
from slp_lightning.runtime.model import ARRAYS, DESCRIPTION
from slp_lightning.runtime.options import ServeOptions
from slp_lightning.runtime.predictor import BasePredictor
from slp_lightning.utils.limits import MAX_IMAGE_PIXELS

try:
    import uvicorn
    from uvicorn.supervisors import Multiprocess

    from slp_lightning.runtime.server.app import create_app
    from slp_lightning.runtime.server.monitoring import SHARED_FOLDER, request_log
except ImportError as error:
    raise InputError(
        f"`serve` needs the serve extra ({error}). Run: pip install -U 'slp-lightning[serve]', or in an "
        "exported folder: pip install -r requirements.txt"
    ) from error

log = logging.getLogger(__name__)

# Docker kills a container ten seconds after SIGTERM.
_SECONDS_TO_FINISH = 8
_SECONDS_TO_START = 300
# A small file can unpack to a huge image. This many pixels are still more than most cameras have.
_MOST_PIXELS = 64_000_000
# How long a thread may keep Python's lock from another. The default of 5 ms slows small requests tenfold.
_SWITCH_SECONDS = 0.0005


def run_server(load: Callable[[Path], BasePredictor], path: Path, options: ServeOptions) -> None:
    """Answer with the model `load(path)` until the process is interrupted. `load` must be picklable."""
    os.environ.setdefault(MAX_IMAGE_PIXELS.variable, str(_MOST_PIXELS))
    if (model := load(path)).keeps_rows:
        log.warning(KEPT_ROWS_NOTE)
    with _listener(options.host, options.port) as listener:
        address, port = listener.getsockname()[:2]
        host = f"[{address}]" if ":" in address else address
        if ip_address(address).is_loopback:
            # A web page could otherwise reach it, by having its own domain resolve to this machine.
            options = replace(options, allowed_hosts=f"{options.allowed_hosts},localhost,{host}")
        elif not options.api_key:
            log.warning("There is no API key, so all who reach this port can use it.")
        config = uvicorn.Config(
            partial(_start, load, path, _id_of(path), options, model if options.workers == 1 else None),
            factory=True,
            workers=options.workers,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
            timeout_worker_healthcheck=_SECONDS_TO_START,
        )
        del model
        print(f"Serving on http://{host}:{port}", flush=True)  # noqa: T201
        if options.workers == 1:
            uvicorn.Server(config).run([listener])
            return
        with TemporaryDirectory(prefix="slp-metrics-") as os.environ[SHARED_FOLDER]:
            Multiprocess(config, [listener]).run()


def _start(load: Callable[[Path], Any], path: Path, model_id: str, options: ServeOptions, model: Any) -> Any:
    """Set up one worker's process, and make its application."""
    if model is None and _id_of(path) != model_id:
        raise InputError(f"{path} has changed since the server started. Start it again.")
    sys.setswitchinterval(_SWITCH_SECONDS)
    # Its warnings quote the cells of a row.
    columns.log.setLevel(logging.ERROR)
    request_log.addHandler(handler := logging.StreamHandler())
    request_log.setLevel(logging.INFO)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    return create_app(model or load(path), options, model_id)


def _id_of(path: Path) -> str:
    """The start of the SHA-256 of a checkpoint, or of an export's model files end to end."""
    digest = hashlib.sha256()
    for file in (
        [path / DESCRIPTION, path / ARRAYS, *sorted(path.glob("*.onnx"))] if path.is_dir() else [path]
    ):
        with file.open("rb") as content:
            hashlib.file_digest(content, lambda: digest)
    return digest.hexdigest()[:12]


def _listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Change --host or --port.") from None
    # Connections inherit this. Without it, each answer would wait 40 ms between its head and its body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
