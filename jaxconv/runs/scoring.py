"""Validation, calibration and the final score, which share one compiled program."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from jaxconv import inference
from jaxconv.calibration import Calibration
from jaxconv.classifier import Classifier
from jaxconv.data.examples import Examples
from jaxconv.evaluation.metrics import Evaluation
from jaxconv.evaluation.scoring import method_of
from jaxconv.planning.plan import Plan
from jaxconv.runs.compiling import Programs
from jaxconv.runs.loaders import Loaders
from jaxconv.training import TrainState


@dataclass(eq=False)
class Scorer:
    plan: Plan
    programs: Programs
    loaders: Loaders
    examples: Examples
    keeps_validation: bool
    kept: list[inference.Batch] = field(default_factory=list)

    def validate(self, state: TrainState) -> Evaluation | None:
        if "val" not in self.loaders:
            return None
        return self._evaluated(self._log_probabilities(state, "val", 1), "val", "val")

    def calibrate(self, state: TrainState) -> Calibration:
        if "val" not in self.loaders:
            return Calibration()
        labels, learned = self.examples.splits["val"].labels, self.examples.learned["val"]
        return Calibration.fit(self._log_probabilities(state, "val", 1), labels, ~learned)

    def final_score(self, state: TrainState, classifier: Classifier) -> Evaluation:
        (part, name), crops = self.examples.scored, self.plan.crops
        if self.programs.placement.trunk and (part == "test" or crops > 1):
            # The trunk's outputs for those are not kept. The scan has already judged their scale.
            images = self.examples.splits[part].images
            rows = replace(classifier, any_scale=True).log_probabilities(images, crops)
        else:
            rows = map(classifier.calibration.applied, self._log_probabilities(state, part, crops))
        return replace(self._evaluated(rows, part, name), method=method_of(crops))

    def _evaluated(self, rows: Iterable[np.ndarray], part: str, name: str) -> Evaluation:
        result = Evaluation.of(rows, self.examples.splits[part].labels, self.examples.classes, name)
        return result.without(self.examples.learned[part])

    def _log_probabilities(self, state: TrainState, part: str, crops: int) -> Iterator[np.ndarray]:
        forward, loader = self.programs.forward, self.loaders[part]
        batches: Iterable[inference.Batch]
        batches = inference.batches(loader, forward.layout, self.programs.scoring_batch)
        if part == "val" and self.keeps_validation:
            batches = self.kept = self.kept or list(batches)
        views = inference.views(forward.layout, self.plan.preprocessing, crops)
        yield from forward.stream(
            state.eval_variables, views, batches, len(loader), f"Scoring {part}"
        )
