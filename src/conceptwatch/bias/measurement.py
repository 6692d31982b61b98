"""One whole measurement of context bias. ``audit`` and ``ContextBiasMonitor`` both make it."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from ..concepts.summary import ClassConcepts, ExplainedClass, explain_classes
from ..errors import NoRuleError, SetupError, require_counts
from ..model import FrozenModel
from ..network import Layers
from ..relevance.explainer import EstimatorName, Explainer, Method
from ..relevance.recipe import Rule, RuleName
from ..sampling import Sample
from ..sampling.colours import sample_colours
from ..sampling.preparation import Preparation
from ..sampling.reader import BatchReader
from ..tasks import Batch
from ..tasks.names import listed
from .alerts import held_open
from .backgrounds import Backgrounds, Source
from .causes import Evidence, carriers, examples, leaned_on, predicted_instead
from .combining import decisive
from .decision import Criteria
from .rounds import BiasTest
from .swap_test import SwapTest
from .swapper import Swapper
from .verdict import Verdict

OBJECTS_PER_CLASS, MAX_SWAPS = 20, 320


@dataclass(frozen=True)
class BiasSettings:
    """``method`` is None without concepts, and ``criteria`` without swaps."""

    method: Method | None
    criteria: Criteria | None
    objects_per_class: int
    top_concepts: int
    seed: int
    backgrounds: Backgrounds | None

    @classmethod
    def of(
        cls,
        rule: RuleName | Rule | None,
        composite: object,
        estimator: EstimatorName,
        objects_per_class: int | None,
        top_concepts: int,
        concepts: bool,
        swaps: bool,
        threshold: float,
        tolerance: float,
        max_swaps: int | None,
        seed: int,
        backgrounds: Source | None,
    ) -> BiasSettings:
        """From the monitor's arguments with these names."""
        require_counts(top_concepts=top_concepts, objects_per_class=objects_per_class)
        if not (swaps or concepts):
            raise SetupError("swaps=False turns the alerts off, so it needs concepts=True.")
        method = Method.of(rule, composite, estimator, max(10, 2 * top_concepts))
        criteria = Criteria(threshold, tolerance, MAX_SWAPS if max_swaps is None else max_swaps)
        return cls(
            method if concepts else None,
            criteria if swaps else None,
            objects_per_class or OBJECTS_PER_CLASS,
            top_concepts,
            seed,
            None if backgrounds is None else Backgrounds(backgrounds),
        )

    @property
    def sampled_per_class(self) -> int:
        swapped = self.criteria.max_swaps // 2 if self.criteria else 0
        return max(swapped, self.objects_per_class if self.method else 0)

    def check(
        self, model: FrozenModel, one: Batch, layers: Layers, reader: BatchReader
    ) -> tuple[Layers, list[str]]:
        """Try them on one image. Returns ``layers`` or the default ones, and their full names."""
        if self.backgrounds is not None:
            self.backgrounds.check(one.images[0], next(iter(reader.preparations.values()), None))
        if self.method is None:
            return layers, []
        explainer = Explainer(model, layers, self.method)
        try:
            trace = explainer.trace(one)
            trace.scores(trace.matches[:1])
        except NoRuleError:
            # The verdicts need no rules. Each measurement says why it has no concepts.
            if self.criteria is None:
                raise
            return layers, []
        return explainer.layers, list(trace.attribution.layers)


class BiasMeasurement:
    """Making one runs the model. Alerts in ``held`` stay open on less evidence than starts them.

    Attributes:
        verdicts: one for each labelled class of each data loader.
        explained: by label, the classes that have concepts.
        explainer: None if there are no concepts.
        notes: what is absent, and why.
        swaps: how many pairs of images were scored.
    """

    def __init__(
        self,
        model: FrozenModel,
        sample: Sample,
        reader: BatchReader,
        settings: BiasSettings,
        layers: Layers,
        held: Collection[tuple[int, int]] = (),
    ) -> None:
        self.sample = sample.narrowed(settings.sampled_per_class)
        self._names, self._settings = reader.names, settings
        self._bias_tests: dict[int, BiasTest] = {}
        self.verdicts: list[Verdict] = []
        self.explained: dict[int, ExplainedClass] = {}
        self.explainer: Explainer | None = None
        self.notes: list[str] = []
        self.swaps = 0
        if absent := listed(self._names.beyond(self.sample.objects)):
            self.notes.append(f"no figures for {absent}: not among the validation labels")
        if settings.method is not None:
            with self.sparing_verdicts():
                self._explain(model, layers, settings.method)
        if settings.criteria is not None:
            for part in sample.parts or [sample]:
                loader = part.info[part.images[0]].loader
                donors = self._with_backgrounds(part, reader.preparations.get(loader))
                self._test(Swapper(model, donors), loader, settings.criteria, held)

    def evidence(self, verdict: Verdict) -> list[Evidence]:
        """The largest losses and phantoms of a class that has some."""
        swapper = self._bias_tests[verdict.loader].swapper
        return [
            each
            for test in self._telling(verdict)
            for each in examples(swapper, test, self.explainer, verdict.concepts)
        ]

    @contextmanager
    def sparing_verdicts(self) -> Iterator[None]:
        """A fault in the concepts, such as a missing rule, becomes a note if there are swaps."""
        try:
            yield
        except Exception as error:
            if self._settings.criteria is None or isinstance(error, InterruptedError):
                raise
            self.explainer = None
            self.notes.append(
                f"concepts or pictures are missing, which the verdicts do not need: {error}"
            )

    def _explain(self, model: FrozenModel, layers: Layers, method: Method) -> None:
        def prepare() -> None:
            self.explainer = Explainer(model, layers, method)
            self.explainer.watched(self.sample.load(self.sample.images[:1]))

        self.sample.ranks.gather(prepare)
        assert self.explainer is not None
        per_class = self._settings.objects_per_class
        self.explained, not_finite = explain_classes(self.explainer, self.sample, per_class)
        if not self.sample.objects:
            self.notes.append("no context scores: the validation images have no labelled objects")
        if not_finite:
            self.notes.append(
                f"the model's scores are NaN or infinite on {not_finite} of the sampled images"
            )
        if missed := listed(
            [self._names[k] for k in self.sample.objects if k not in self.explained]
        ):
            self.notes.append(
                f"no context scores for {missed}: the model finds none of the sampled objects"
            )
        gaps = [c.name for c in self.classes(0) if any(math.isnan(e.context) for e in c.layers)]
        if unreached := listed(gaps):
            self.notes.append(
                f"context scores are absent for {unreached} in layers that no positive relevance "
                'reaches. For a class that rests on negative weights, try rule="gradient"'
            )

    def classes(self, top: int) -> list[ClassConcepts]:
        """Each explained class with its ``top`` concepts a layer."""
        return [found.summary(self._names[k], top) for k, found in self.explained.items()]

    def _with_backgrounds(self, sample: Sample, preparation: Preparation | None) -> Sample:
        count, backgrounds = self._settings.sampled_per_class, self._settings.backgrounds
        sample = sample.narrowed(count)
        if backgrounds is None:
            return sample
        store = partial(backgrounds.store, sample, count, sample_colours(sample), preparation)
        objects = [label for label in sample.objects if not sample.is_large(label)]
        return sample.with_backgrounds(sample.ranks.gather(store)[0], objects)

    def _test(
        self, swapper: Swapper, loader: int, criteria: Criteria, held: Collection[object]
    ) -> None:
        test = BiasTest(swapper, criteria, self._names, self._settings.seed)
        self._bias_tests[loader] = test
        verdicts = (held_open(each, held, criteria.threshold) for each in test.verdicts())
        self.verdicts += [self._with_causes(v) if v.status == "alert" else v for v in verdicts]
        self.swaps += len({swap.spec for swap in swapper.scores})

    def _telling(self, verdict: Verdict) -> list[SwapTest]:
        """The tests that speak against a class. A phantom's comes last."""
        tests = self._bias_tests[verdict.loader].tests[verdict.label]
        phantoms = [test for test in tests if test.name == "phantom" and verdict.has_phantom]
        first = decisive(tests)
        return (
            phantoms
            if first is None or (phantoms and first.status != "alert")
            else [first, *phantoms]
        )

    def _with_causes(self, alert: Verdict) -> Verdict:
        swapper, test = self._bias_tests[alert.loader].swapper, self._telling(alert)[0]
        if (companion := leaned_on(swapper, test)) is not None:
            alert = replace(alert, leans_on=self._names[companion])
        if test.name != "phantom" and (label := predicted_instead(swapper, test)) != alert.label:
            name = "nothing" if label is None else self._names[label]
            alert = replace(alert, predicted_instead=name)
        if self.explainer is not None:
            with self.sparing_verdicts():
                alert = replace(alert, concepts=carriers(swapper, test, self.explainer))
        return alert
