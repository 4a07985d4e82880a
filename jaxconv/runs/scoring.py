"""Validation and the final score, which share one compiled program."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from jaxconv import inference
from jaxconv.classifier import Classifier
from jaxconv.data.examples import Examples
from jaxconv.evaluation.metrics import Evaluation
from jaxconv.evaluation.scoring import method_of, score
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
        return self._score(state, "val", "val", crops=1) if "val" in self.loaders else None

    def final_score(self, state: TrainState, classifier: Classifier) -> Evaluation:
        (part, name), crops = self.examples.scored, self.plan.crops
        if self.programs.placement.trunk and (part == "test" or crops > 1):
            # The trunk's outputs for those are not kept. The scan has already judged their scale.
            whole = replace(classifier, any_scale=True)
            result = score([whole], self.examples.splits[part], name, crops)
            return result.without(self.examples.learned[part])
        return self._score(state, part, name, crops)

    def _score(self, state: TrainState, part: str, name: str, crops: int) -> Evaluation:
        forward, loader, examples = self.programs.forward, self.loaders[part], self.examples
        batches: Iterable[inference.Batch]
        batches = inference.batches(loader, forward.layout, self.programs.scoring_batch)
        if part == "val" and self.keeps_validation:
            batches = self.kept = self.kept or list(batches)
        views = inference.views(forward.layout, self.plan.preprocessing, crops)
        rows = forward.stream(state.eval_variables, views, batches, len(loader), f"Scoring {part}")
        result = Evaluation.of(rows, examples.splits[part].labels, examples.classes, name)
        return replace(result, method=method_of(crops)).without(examples.learned[part])
