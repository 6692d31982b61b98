"""The format in which the Concepts tab's data lies in event files. It does not import torch.

One monitor's validation is one summary: a sequence of blobs. The first is JSON and gives each
part's place by its name. A part is JSON too, in which ``{"picture": n}`` stands for a JPEG blob.
"""

from __future__ import annotations

import io
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from PIL import Image
from tensorboard.compat.proto import summary_pb2, tensor_pb2, types_pb2

PLUGIN_NAME = "conceptwatch"
FORMAT_VERSION = 4


@dataclass(frozen=True)
class Moment:
    """One validation. ``stage`` is ``"fit"``, ``"validate"``, ``"test"`` or ``"audit"``."""

    stage: str
    epoch: int | None
    step: int | None


def jpeg(picture: Image.Image) -> bytes:
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=82)
    return encoded.getvalue()


def encode_parts(parts: Mapping[str, Any]) -> list[bytes]:
    blobs = [b""]

    def stored(blob: bytes) -> int:
        blobs.append(blob)
        return len(blobs) - 1

    def plain(value: Any) -> Any:
        if isinstance(value, Image.Image):
            return {"picture": stored(jpeg(value))}
        if isinstance(value, Mapping):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, float):
            return float(f"{value:.6g}") if math.isfinite(value) else None
        return value

    places = {name: stored(_json(plain(part))) for name, part in parts.items()}
    blobs[0] = _json(places)
    return blobs


def record_summary(monitor: str, moment: Moment, blobs: Sequence[bytes]) -> summary_pb2.Summary:
    header = {"format_version": FORMAT_VERSION, "monitor": monitor, **asdict(moment)}
    summary = summary_pb2.Summary()
    # TensorBoard keeps only a few steps of a tag, so each validation has a tag of its own.
    value = summary.value.add(tag=f"{PLUGIN_NAME}/{monitor}/{moment.stage}/{moment.step}")
    value.metadata.data_class = summary_pb2.DATA_CLASS_BLOB_SEQUENCE
    value.metadata.plugin_data.plugin_name = PLUGIN_NAME
    value.metadata.plugin_data.content = _json(header)
    value.tensor.CopyFrom(tensor_pb2.TensorProto(dtype=types_pb2.DT_STRING, string_val=blobs))
    value.tensor.tensor_shape.dim.add(size=len(blobs))
    return summary


def trends_of(
    measurements: Iterable[tuple[Mapping[str, Any], Sequence[Mapping[str, Any]] | None]],
) -> dict[str, list[dict[str, Any]]]:
    """From moments and their verdicts: for each label, or label/loader, its measured reliances."""
    trends: dict[str, list[dict[str, Any]]] = {}
    for moment, verdicts in measurements:
        when = {key: moment[key] for key in ("id", "stage", "epoch", "step")}
        for verdict in verdicts or ():
            if verdict["reliance"] is not None and verdict.get("tested_at") is None:
                loader = f"/{verdict['loader']}" if verdict.get("loader") else ""
                point = when | {"reliance": round(verdict["reliance"], 2)}
                trends.setdefault(f"{verdict['label']}{loader}", []).append(point)
    return trends


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()
