"""The Concepts tab. TensorBoard imports this at every start, so it must not import torch."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tensorboard import plugin_util
from tensorboard.backend.http_util import Respond
from tensorboard.plugins import base_plugin
from werkzeug import Request, Response

from ..record import PLUGIN_NAME
from .store import Store

_STATIC = Path(__file__).with_name("static")
_TYPES = {".js": "text/javascript", ".css": "text/css"}


class ConceptsPlugin(base_plugin.TBPlugin):
    plugin_name = PLUGIN_NAME

    def __init__(self, context: base_plugin.TBContext) -> None:
        self._provider = context.data_provider

    def is_active(self) -> bool:
        """TensorBoard makes the tab active by itself once a run has its data."""
        return False

    def frontend_metadata(self) -> base_plugin.FrontendMetadata:
        return base_plugin.FrontendMetadata(es_module_path="/index.js", tab_name="Concepts")

    def get_plugin_apps(self) -> dict[str, Any]:
        routes: dict[str, Callable[[Request], Response]] = {
            "/runs": self._runs,
            "/part": self._part,
            "/picture": self._picture,
            "/trends": self._trends,
        }
        files = (file for file in _STATIC.iterdir() if file.suffix in _TYPES)
        routes |= {f"/{file.name}": partial(_static, file) for file in files}
        return {route: Request.application(handler) for route, handler in routes.items()}

    def _store(self, request: Request) -> Store:
        environment = request.environ
        context, experiment = (
            plugin_util.context(environment),
            plugin_util.experiment_id(environment),
        )
        return Store(self._provider, context, experiment)

    def _runs(self, request: Request) -> Response:
        return _json(request, list(self._store(request).runs().items()))

    def _part(self, request: Request) -> Response:
        run, monitor, moment, name = (request.args[k] for k in ("run", "monitor", "moment", "name"))
        return _json(request, self._store(request).part(run, monitor, moment, name))

    def _picture(self, request: Request) -> Response:
        run, monitor, moment = (request.args[key] for key in ("run", "monitor", "moment"))
        place = request.args.get("place", -1, int)
        picture = self._store(request).picture(run, monitor, moment, place)
        if picture is None:
            return Respond(request, "There is no such picture.", "text/plain", code=404)
        return Respond(request, picture, "image/jpeg")

    def _trends(self, request: Request) -> Response:
        return _json(request, self._store(request).trends(request.args["run"]))


def _json(request: Request, value: Any) -> Response:
    return Respond(request, json.dumps(value, separators=(",", ":")), "application/json")


def _static(file: Path, request: Request) -> Response:
    return Respond(request, file.read_bytes(), _TYPES[file.suffix])
