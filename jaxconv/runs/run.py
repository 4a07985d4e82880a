"""One run, from top to bottom: plan, compile, read the data, train, save the model, report."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import jax
import optax

from jaxconv import training
from jaxconv.classifier import Classifier
from jaxconv.console import note
from jaxconv.data import Dataset
from jaxconv.data.examples import read_examples
from jaxconv.parallel.devices import step_precision
from jaxconv.parallel.layout import to_host
from jaxconv.parallel.peers import joined
from jaxconv.parallel.processes import barrier
from jaxconv.planning.config import TrainConfig
from jaxconv.planning.facts import Facts
from jaxconv.planning.network import Start
from jaxconv.planning.plan import Plan, make_plan
from jaxconv.runs import identity, reporting
from jaxconv.runs.callbacks import Callback, Callbacks
from jaxconv.runs.checkpoints import Checkpoints
from jaxconv.runs.compacting import compact, state_from_model
from jaxconv.runs.compiling import Programs
from jaxconv.runs.feeds import explaining_memory, open_feed
from jaxconv.runs.folder import RunFolder
from jaxconv.runs.history import History
from jaxconv.runs.loaders import open_loaders
from jaxconv.runs.log import MetricsLog
from jaxconv.runs.loop import Loop
from jaxconv.runs.placement import choose_placement, with_caches
from jaxconv.runs.scoring import Scorer


def run(
    start: Start,
    dataset: Dataset,
    asked: TrainConfig,
    out: Path,
    devices: Sequence[jax.Device],
    optimizer: optax.GradientTransformation | None,
    loss: training.Loss | None,
    callbacks: Sequence[Callback],
) -> Classifier:
    with RunFolder(out) as folder, ExitStack() as cleanup:
        # A run that is resumed keeps the settings that were chosen at its start.
        config = folder.continued(asked)
        dataset = start.naming(dataset, folder.stored["data"]["classes"] if folder.stored else None)
        precision = step_precision(config.precision, devices)

        def plan_for(facts: Facts) -> Plan:
            return make_plan(config, start, facts, precision, optimizer, loss)

        # A sample of the images settles every shape. That is enough for a draft of the plan, from
        # which `init_state` and the step of `make_train_step` are compiled during the scan.
        facts = Facts.from_sample(dataset, config.bands, joined())
        draft = plan_for(facts)
        placement = choose_placement(draft, facts, devices, asked)
        own_code = identity.of_own_code(draft, optimizer, loss, callbacks)
        programs = cleanup.enter_context(closing(Programs(draft, placement)))
        if not folder.was_finished:  # else they are needed only if it turns out to be extended
            programs.start(with_first_state=not folder.stored)

        # The scan reads every image, and the plan gets its statistics and its length.
        examples = read_examples(
            with_caches(dataset, draft, placement),
            draft.preprocessing.canvas,
            draft.splits.holdout,
            start.trained_on,
            skip_unreadable=draft.skip_unreadable,
            any_scale=draft.any_scale,
            grouping=draft.grouping,
            known_classes=bool(start.source) and not draft.network.new_layers,
            split_rule=folder.split_rule,
            peers=joined(),
        )
        plan = plan_for(replace(facts, examples=examples))
        model = plan.network.model
        run_identity = identity.of_inputs(plan, examples) | own_code
        folder.check_same_run(plan.steps, run_identity)
        if folder.is_finished_at(plan.steps):
            note(f"{out} is already finished")
            reporting.print_result(folder)
            return Classifier.open(folder.model, model)

        # All of the classifier that will not change is stored now, so it opens at any checkpoint.
        classifier = Classifier(
            model,
            variables=plan.network.frozen_variables,
            preprocessing=plan.preprocessing,
            classes=examples.classes,
            trained_on=examples.trained_on,
            trained_in=plan.precision,
            numbered=bool(start.source and start.source.numbered and not plan.network.new_layers),
            devices=placement.layout.mesh.local_devices,
        )
        folder.begin(asked, plan.settings, run_identity, classifier)
        reporting.announce(plan, examples, placement.layout)
        cleanup.enter_context(explaining_memory(plan, placement))

        # The state is the latest checkpoint's, or else the first.
        checkpoints = cleanup.enter_context(
            closing(Checkpoints(folder, programs.abstract_state, plan, placement.layout))
        )
        if resumed := checkpoints.restore_latest():
            state, history = resumed
        elif folder.is_compacted:
            state, history = state_from_model(folder, plan, placement.layout)
            checkpoints.save(state, history)
        else:
            state, history = programs.first_state(), History()
        if history.step:
            note(f"Resuming at step {history.step:,} of {plan.steps:,}")

        # Train. The feed launches the compiled step, and the loop counts in `history` as it goes.
        loaders = open_loaders(plan, placement, examples, state, folder)
        feed = cleanup.enter_context(closing(open_feed(plan, programs, loaders, examples)))
        scorer = Scorer(plan, programs, loaders, examples, keeps_validation=feed.keeps_validation)
        log = cleanup.enter_context(closing(MetricsLog(plan, folder, examples, history)))
        loop = Loop(plan, feed, scorer, log, checkpoints, Callbacks(callbacks, history), history)
        state = loop.run(state)
        if plan.early_stopping and history.best_step:
            note(f"Keeping step {history.best_step:,} of {history.step:,}, the best on validation")
            state, _ = checkpoints.restore(history.best_step)

        # Calibrate, score and save the model. A run that has a summary is finished.
        variables, calibration = to_host(state.eval_variables), scorer.calibrate(state)
        classifier = replace(classifier, variables=variables, calibration=calibration)
        evaluation = scorer.final_score(state, classifier)
        classifier = replace(classifier, calibration=evaluation.counted_in(calibration))
        folder.save_model(classifier)
        reporting.write_report(folder, plan, examples, classifier, evaluation, dataset.source)
        compact(folder, plan, history)
        folder.finish(evaluation.summary() | reporting.totals(plan, history, dataset.source))
        barrier("the run is stored")
        reporting.print_result(folder)
        return Classifier.open(folder.model, model)
