"""Which images show the same scene, such as frames of one video, and so are one observation."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import numpy as np

from .sample import ImageInfo

# Two thumbnails show one scene if half of their cells agree within this share of the range.
_AGREEMENT = 0.02
# Each image is compared with so many scenes, the nearest in brightness.
_COMPARED = 64
# So few backgrounds are a studio's or a microscope's. They are all there is, and no sample.
_FEWEST_SCENES = 4


def scenes_of(info: Mapping[bytes, ImageInfo]) -> dict[bytes, Hashable]:
    """For each image its group: the user's, or else the first image that looks nearly the same."""
    if any(each.group is not None for each in info.values()):
        return {key: key if each.group is None else each.group for key, each in info.items()}
    keys = list(info)
    looks = np.stack([info[key].thumbnail.T for key in keys]) if keys else np.zeros((0, 1, 1))
    tolerance = _AGREEMENT * (np.ptp(looks) if keys else 0)
    firsts: list[int] = []
    scenes: dict[bytes, Hashable] = {}
    for place in np.median(looks.sum(1), 1).argsort(kind="stable"):
        recent = firsts[-_COMPARED:]
        agreeing = (np.abs(looks[recent] - looks[place]).max(1) <= tolerance).mean(1)
        if recent and agreeing.max() >= 0.5:
            scenes[keys[place]] = keys[recent[agreeing.argmax()]]
        else:
            firsts.append(place)
            scenes[keys[place]] = keys[place]
    return scenes if len(firsts) >= _FEWEST_SCENES else {key: key for key in keys}
