"""Everything that one measurement shows, and its way into event files."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary

from .record import Moment, encode_parts, jpeg, record_summary

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

_CHARTS = {
    "Context bias": {
        "reliance by class": "bias/reliance/.*",
        "phantoms by class": "bias/phantom/.*",
        "classes by verdict": "bias/(alerts|clean|undecided|not_testable)",
        "context scores": "context/.*",
        "background sensitivity": "sensitivity/.*",
    },
    "Explanations": {
        "margin over random": "faithfulness/.*/flipping/margin$",
        "share of concepts for 80%": "complexity/.*/share",
        "CAMIoU, foreground": "camiou/[^/]*/fg$",
        "CAMIoU, background": "camiou/[^/]*/bg$",
    },
    "Debiasing": {
        "share of images treated": "debias/rate/.*",
        "score in context": "debias/score/.*",
    },
    "Cost": {"seconds a measurement": "cost/.*/seconds"},
}


@dataclass
class Summaries:
    """Scalars, Markdown texts and pictures by tag, and the Concepts tab's ``parts`` by name.

    ``lines`` are printed unless the last measurement had them too, and ``news`` always. Each of the
    ``drawings`` adds pictures and parts. They need no device, so they can wait for ``draw``.
    """

    scalars: dict[str, float] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    pictures: dict[str, Image.Image] = field(default_factory=dict)
    parts: dict[str, Any] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    news: list[str] = field(default_factory=list)
    drawings: list[Callable[[], object]] = field(default_factory=list)

    def draw(self) -> None:
        while self.drawings:
            self.drawings.pop(0)()

    @cached_property
    def blobs(self) -> list[bytes]:
        """The parts as they are stored."""
        return encode_parts(self.parts | {"notes": self.lines})

    def write(
        self, writer: SummaryWriter, monitor: str, moment: Moment, step: int, prefix: str = ""
    ) -> None:
        """All but the scalars, at the loggers' ``step``. ``prefix`` goes before the tags."""
        for name, text in self.texts.items():
            writer.add_text(prefix + name, text, step)
        events = [_image_summary(prefix + name, each) for name, each in self.pictures.items()]
        events.append(record_summary(monitor, moment, self.blobs))
        for event in events:
            writer._get_file_writer().add_summary(event, step)
        writer.flush()


def write_layout(writer: SummaryWriter) -> None:
    """The charts of TensorBoard's Custom Scalars tab."""
    writer.add_custom_scalars(
        {
            section: {title: ["Multiline", [pattern]] for title, pattern in charts.items()}
            for section, charts in _CHARTS.items()
        }
    )


def _image_summary(name: str, picture: Image.Image) -> Summary:
    """As JPEG: ``add_image`` writes PNG, which takes several times the space for photographs."""
    image = Summary.Image(
        height=picture.height, width=picture.width, colorspace=3, encoded_image_string=jpeg(picture)
    )
    return Summary(value=[Summary.Value(tag=name, image=image)])
