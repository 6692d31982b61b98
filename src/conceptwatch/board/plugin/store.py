"""Reads the records of one experiment through TensorBoard's data provider."""

from __future__ import annotations

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tensorboard.data.provider import RunTagFilter

from ..record import FORMAT_VERSION, PLUGIN_NAME, trends_of

_STAGES = ("fit", "validate", "test")
# Each read waits about 30 ms for TensorBoard's data server.
_READERS = 32


class Store:
    """A moment's id is its stage and step, such as ``fit/200``."""

    def __init__(self, provider: Any, context: Any, experiment: str) -> None:
        self._provider, self._context = provider, context
        self._scope = {"experiment_id": experiment, "plugin_name": PLUGIN_NAME}

    def runs(self, only: str | None = None) -> dict[str, list[dict[str, Any]]]:
        """Each run's moments in order. ``is_newer`` marks those from a later release."""
        wanted = RunTagFilter(runs=None if only is None else [only])
        listing = self._provider.list_blob_sequences(
            self._context, run_tag_filter=wanted, **self._scope
        )
        runs = {}
        for run, tags in sorted(listing.items(), key=lambda pair: _last_written(pair[1])):
            moments: dict[str, dict[str, Any]] = {}
            for series in tags.values():
                header = json.loads(series.plugin_content)
                name = f"{header['stage']}/{header['step']}"
                own = {key: header[key] for key in ("stage", "epoch", "step")}
                moment = moments.setdefault(name, {"id": name, **own, "monitors": [], "written": 0})
                moment["monitors"] = sorted([*moment["monitors"], header["monitor"]])
                moment["written"] = max(moment["written"], series.max_wall_time or 0)
                moment["is_newer"] = header["format_version"] > FORMAT_VERSION
            runs[run] = sorted(
                moments.values(), key=lambda m: (m["step"], _STAGES.index(m["stage"]))
            )
        return runs

    def part(self, run: str, monitor: str, moment: str, name: str) -> Any:
        """The latest such part up to this moment, with the moment that it is from. Or None."""
        moments = self.runs(run).get(run, [])
        place = next((i for i, each in enumerate(moments) if each["id"] == moment), -1)
        searched = [each for each in moments[: place + 1][::-1] if monitor in each["monitors"]]
        blobs = self._blobs(run, monitor, [each["id"] for each in searched])
        # Most parts are in the first record. One that is not may be in none of hundreds.
        with ThreadPoolExecutor(_READERS) as pool:
            for some in (searched[:1], searched[1:]):
                parts = pool.map(lambda each: self._read_part(blobs[each["id"]], name), some)
                for each, data in zip(some, parts, strict=True):
                    if data is not None:
                        return {"moment": each, "data": data}
        return None

    def picture(self, run: str, monitor: str, moment: str, place: int) -> bytes | None:
        keys = self._blobs(run, monitor, [moment])[moment]
        return self._read(keys[place]) if 0 < place < len(keys) else None

    def trends(self, run: str) -> dict[str, list[dict[str, Any]]]:
        moments = self.runs(run).get(run, [])
        blobs = self._blobs(run, "context_bias", [each["id"] for each in moments])
        with ThreadPoolExecutor(_READERS) as pool:
            parts = list(pool.map(lambda keys: self._read_part(keys, "verdicts"), blobs.values()))
        return trends_of(zip(moments, parts, strict=True))

    def _blobs(self, run: str, monitor: str, moments: list[str]) -> dict[str, list[str]]:
        tags = {moment: f"{PLUGIN_NAME}/{monitor}/{moment}" for moment in moments}
        found = self._provider.read_blob_sequences(
            self._context,
            downsample=1,
            run_tag_filter=RunTagFilter([run], list(tags.values())),
            **self._scope,
        ).get(run, {})
        return {
            moment: [blob.blob_key for datum in found.get(tag, [])[-1:] for blob in datum.values]
            for moment, tag in tags.items()
        }

    def _read_part(self, keys: list[str], name: str) -> Any:
        place = json.loads(self._read(keys[0])).get(name) if keys else None
        return None if place is None else json.loads(self._read(keys[place]))

    def _read(self, key: str) -> bytes:
        return bytes(self._provider.read_blob(self._context, blob_key=key))


def _last_written(tags: dict[str, Any]) -> float:
    return max((series.max_wall_time or 0 for series in tags.values()), default=0)
