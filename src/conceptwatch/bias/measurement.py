"""One whole measurement of context bias. ``audit`` and ``ContextBiasMonitor`` both make it."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from ..concepts.atlas import Atlas, make_atlases
from ..concepts.summary import ClassConcepts, ExplainedClass, explain_classes
from ..errors import NoRuleError, SetupError, require_counts
from ..model import FrozenModel
from ..network import Layers
from ..relevance.explainer import EstimatorName, Explainer, Method
from ..relevance.modules import hidden_layers
from ..relevance.recipe import RANKING_RULE, Rule, RuleName
from ..sampling import Sample
from ..sampling.colours import Bands, sample_colours
from ..sampling.preparation import Preparation
from ..sampling.reader import BatchReader
from ..tasks import Batch
from ..tasks.names import listed
from .alerts import held_open
from .backgrounds import Backgrounds, Source
from .carriers import PATCHED_SWAPS, SEARCHED_LAYERS, find_cause
from .causes import leaned_on, predicted_instead
from .combining import decisive
from .decision import Criteria
from .evidence import Evidence, Response, describe_cause, examples, largest_losses
from .patching import Patcher
from .report import SwapRow
from .rounds import BiasTest
from .sensitivity import class_sensitivities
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
    sensitivity: bool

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
        sensitivity: bool,
    ) -> BiasSettings:
        """From the monitor's arguments with these names."""
        require_counts(top_concepts=top_concepts, objects_per_class=objects_per_class)
        if not (swaps or concepts):
            raise SetupError("swaps=False turns the alerts off, so it needs concepts=True.")
        if sensitivity and (not concepts or composite is not None):
            raise SetupError(
                "sensitivity=True compares the concepts' relevance under rule=, so it needs "
                "concepts=True and no composite."
            )
        method = Method.of(rule, composite, estimator, max(10, 2 * top_concepts))
        if rule is None and composite is None:
            method = replace(method, ranking=Rule(RANKING_RULE))
        criteria = Criteria(threshold, tolerance, MAX_SWAPS if max_swaps is None else max_swaps)
        return cls(
            method if concepts else None,
            criteria if swaps else None,
            objects_per_class or OBJECTS_PER_CLASS,
            top_concepts,
            seed,
            None if backgrounds is None else Backgrounds(backgrounds),
            sensitivity,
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
        responses: by a verdict's key, what each of its concepts responds to.
        colours: make the images fit to be shown.
        swaps: how many pairs of images were scored.
    """

    def __init__(
        self,
        model: FrozenModel,
        sample: Sample,
        reader: BatchReader,
        settings: BiasSettings,
        layers: Layers,
        bands: Bands | None = None,
        held: Collection[tuple[int, int]] = (),
    ) -> None:
        self.sample = sample.narrowed(settings.sampled_per_class)
        self._names, self.settings = reader.names, settings
        self._bias_tests: dict[int, BiasTest] = {}
        self.verdicts: list[Verdict] = []
        self.explained: dict[int, ExplainedClass] = {}
        self.explainer: Explainer | None = None
        self.notes: list[str] = []
        self.responses: dict[tuple[int, int], list[Response]] = {}
        self.swaps, self.colours = 0, sample_colours(self.sample, bands)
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

    @property
    def swappers(self) -> dict[int, Swapper]:
        """Each data loader's."""
        return {loader: test.swapper for loader, test in self._bias_tests.items()}

    def evidence(self, verdicts: Sequence[Verdict]) -> list[list[Evidence]]:
        """For each of these classes, its largest losses and phantoms."""

        def work(verdict: Verdict) -> list[Evidence]:
            swapper, tests = self._bias_tests[verdict.loader].swapper, self._telling(verdict)
            return [each for test in tests for each in examples(swapper, test, self.colours)]

        return self.sample.ranks.map(work, verdicts, "Drawing swaps")

    def atlases(self, classes: Sequence[ClassConcepts]) -> list[tuple[ClassConcepts, Atlas]]:
        if self.explainer is None:
            return []
        wanted = {
            found.label: [
                (layer.name, each.index) for layer in found.layers for each in layer.concepts
            ]
            for found in classes
        }
        made = make_atlases(self.explainer, self.sample, self.explained, wanted, self.colours)
        return [(found, made[found.label]) for found in classes if found.label in made]

    @contextmanager
    def sparing_verdicts(self) -> Iterator[None]:
        """A fault in the concepts, such as a missing rule, becomes a note if there are swaps."""
        try:
            yield
        except Exception as error:
            if self.settings.criteria is None or isinstance(error, InterruptedError):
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
        per_class = self.settings.objects_per_class
        self.explained, not_finite = explain_classes(self.explainer, self.sample, per_class)
        if self.settings.sensitivity:
            self._add_sensitivities(self.explainer)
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
                f"context scores are absent for {unreached} where no pixel is background, and in "
                "layers that no positive relevance reaches" + self._advice_on_rule()
            )

    def _add_sensitivities(self, explainer: Explainer) -> None:
        method = replace(explainer.method, ranking=None)
        replaying = Explainer(explainer.model, explainer.layers, method, replays=True)
        objects = [each for found in self.explained.values() for each in found.objects]
        measured = class_sensitivities(replaying, self.sample, objects, self.settings.seed)
        for label, layers in measured.items():
            self.explained[label].sensitivities = layers

    def _advice_on_rule(self) -> str:
        method = self.settings.method
        if method is None or method.rule.name == "gradient":
            return ""
        return '. For a class that rests on negative weights, try rule="gradient"'

    def classes(self, top: int) -> list[ClassConcepts]:
        """Each explained class with its ``top`` concepts a layer."""
        return [found.summary(self._names[k], top) for k, found in self.explained.items()]

    def _with_backgrounds(self, sample: Sample, preparation: Preparation | None) -> Sample:
        count, backgrounds = self.settings.sampled_per_class, self.settings.backgrounds
        sample = sample.narrowed(count)
        if backgrounds is None:
            return sample
        store = partial(backgrounds.store, sample, count, self.colours, preparation)
        objects = [label for label in sample.objects if not sample.is_large(label)]
        return sample.with_backgrounds(sample.ranks.gather(store)[0], objects)

    def _test(
        self, swapper: Swapper, loader: int, criteria: Criteria, held: Collection[object]
    ) -> None:
        test = BiasTest(swapper, criteria, self._names, self.settings.seed)
        self._bias_tests[loader] = test
        verdicts = (held_open(each, held, criteria.threshold) for each in test.verdicts())
        found = [self._with_causes(v) if v.status == "alert" else v for v in verdicts]
        if self.explainer is not None and any(each.status == "alert" for each in found):
            with self.sparing_verdicts():
                found = self._with_concepts(found, swapper, self.explainer.method)
        self.verdicts += found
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
        return alert

    def _with_concepts(
        self, verdicts: list[Verdict], swapper: Swapper, method: Method
    ) -> list[Verdict]:
        model, sample = swapper.model, swapper.sample
        one = partial(sample.load, sample.images[:1])
        layers = sample.ranks.gather(lambda: hidden_layers(model, one(), SEARCHED_LAYERS))[0]

        def work(alert: Verdict) -> tuple[Verdict, list[Response]]:
            swaps = largest_losses(swapper, self._telling(alert)[0])[:PATCHED_SWAPS]
            if not layers or (cause := find_cause(Patcher(swapper, layers), swaps)) is None:
                return alert, []
            alert = replace(alert, restored=cause.restored, restored_by_chance=cause.by_chance)
            if not cause.shares:
                return alert, []
            plain = replace(
                method, ranking=None, composite=None, estimator="heatmap", signed_concepts=0
            )
            explainer = Explainer(model, [cause.layer], plain, replays=True)
            concepts, responses = describe_cause(swapper, swaps, cause, explainer, self.colours)
            return replace(alert, concepts=concepts), responses

        alerts = [each for each in verdicts if each.status == "alert"]
        found = {
            each.key: (each, own) for each, own in sample.ranks.map(work, alerts, "Finding causes")
        }
        self.responses |= {key: own for key, (_, own) in found.items()}
        return [found[each.key][0] if each.key in found else each for each in verdicts]

    def swap_rows(self) -> list[SwapRow]:
        """Every swap that a verdict rests on."""
        return [
            SwapRow(
                loader,
                self._names[label],
                test.name,
                *own.swapper.names(swap),
                swap.object.slot,
                own.swapper.originals[swap.object],
                *own.swapper.scores[swap],
            )
            for loader, own in self._bias_tests.items()
            for label, tests in own.tests.items()
            for test in tests
            for swap in test.swaps
        ]
