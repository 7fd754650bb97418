"""Runs the training loop.

`Trainer.train_step` is one optimizer step, and `Trainer.run` repeats it with the periodic work in
between: logging, validating and saving. Only that periodic work waits for the device. The package
run/ has what surrounds the loop.
"""

import contextlib
import functools
import gc
from collections.abc import Iterable

import torch.distributed as dist

from titanlite.config import Config
from titanlite.errors import ConfigError, RunError
from titanlite.log import logger
from titanlite.metrics.profiling import profiling
from titanlite.metrics.reporter import Reporter
from titanlite.metrics.sinks import Row
from titanlite.optim import StepResult, learning_rate
from titanlite.parallel.world import disconnect, launched_size
from titanlite.run.agreement import Agreement, Request
from titanlite.run.callbacks import Callback, Hooks, load_callbacks
from titanlite.run.failures import explained, is_interruption
from titanlite.run.observe import observing, validate
from titanlite.run.outputs import check_folders, open_records
from titanlite.run.setup import set_up
from titanlite.run.stopping import Reason, Stopper
from titanlite.shims.distributed import forget_meshes
from titanlite.shims.groups import groups_restored


class Trainer:
    """Holds one rank's part of a run. Every method but `close` is a collective."""

    def __init__(
        self, config: Config, callbacks: Iterable[Callback] = (), launched: float | None = None
    ) -> None:
        """Set the run up, or resume it. The time limit counts from the time `launched`."""
        callbacks = load_callbacks(config.job.callbacks, callbacks)
        check_folders(config)
        with contextlib.ExitStack() as resources:
            parts = set_up(config, resources)
            start, self.engine, self.corpus, self.suite, self.loader, self.saver = parts
            self.config, self.world = start.config, self.engine.world
            self.records = open_records(start, self.world, self.saver, resources)
            flops = self.engine.counts.flops_per_token
            self.reporter = Reporter(self.config, self.world, self.records, flops, start.step)
            self._hooks = Hooks(callbacks, self.engine, self.reporter)
            self._resources = resources.pop_all()
        self.step, self.tokens_seen, self._first = start.step, start.tokens_seen, start.step + 1
        self._agreement = Agreement(self.world)
        limit = self.config.training.time_limit_minutes
        self._stopper = Stopper(limit, launched, steps_to_stop=1 + self._agreement.delay)

    def run(self) -> None:
        """Train until the last step, or until something asks for a stop."""
        try:
            stop = self._train()
        except BaseException as error:
            if not is_interruption(error):
                self.records.conclude(error)
            raise
        self.records.conclude()
        self._finish(stop)

    def train_step(self) -> StepResult:
        """Run one optimizer step. The device's work is queued, and not awaited."""
        self.step += 1
        self.tokens_seen += self.world.layout.global_batch * self.config.training.seq_len
        with self.reporter.loading_data():
            batch = next(self.loader)
        self.engine.seed_step(self.step)
        share = self.engine.runner.train(batch)
        self._hooks.before_update(self.step, self.tokens_seen, share)
        return self.engine.update(self.step, learning_rate(self.config, self.step), share)

    def save(self) -> None:
        """Save a checkpoint, unless this step has one already or the run has diverged."""
        if self.saver and self.saver.newest != self.step:
            self.engine.optimizer.guard.check()
            with self.reporter.paused(self.step):
                weights, optimizer = self.engine.weights(), self.engine.optimizer.state()
                self.saver.save(weights, optimizer, self.step, self.tokens_seen)

    def close(self) -> None:
        self._resources.close()

    def _train(self) -> Reason:
        stop = Reason.NONE
        with (
            self._stopper.catching_signals(),
            profiling(self.config, self.world.device, self.world.rank, self.step) as profiled,
        ):
            self._hooks.on_start(self.step, self.tokens_seen)
            if self.records.validation_is_owed:  # the last launch saved this step in a hurry
                stop = self._validate().stop
            while self.step < self.config.training.steps and not stop:
                with observing(self.engine, self.reporter, self.step + 1):
                    result = self.train_step()
                profiled(self.step)
                self._stopper.time_step()
                if self.step == self._first:
                    self._settle()
                self._hooks.after_step(result)
                stop = self._do_periodic_work(result)
            if self.saver:
                self.save()
                self.saver.wait()
            self._hooks.on_end()
        return stop

    def _do_periodic_work(self, result: StepResult) -> Reason:
        """Log, validate and save if this step calls for it, and return any reason to stop."""
        config, settings = self.config, self.config.validation
        logs = self.reporter.is_due(self.step) or self.step == self._first
        # Without validation, text is still sampled after the last step.
        validates = self._is_due(settings.freq if settings.enable else config.training.steps)
        trial = self.step == 1 and config.checkpoint.enable_first_step_checkpoint
        saves = self.saver is not None and (trial or self._is_due(config.checkpoint.interval))
        # A callback's request holds for this very step, whatever the layout.
        asked = self._agree(wait=logs or validates or saves or self._hooks.in_use)
        if logs or validates or saves or asked.stop or asked.save:
            self.engine.optimizer.guard.check()
            added = self._hooks.collect_metrics()
            if logs or asked.stop:
                lr = learning_rate(config, self.step)
                self.reporter.log_step(self.step, result, lr, self.tokens_seen, added)
            else:
                self.reporter.log_added(added)
            if validates:
                if asked.stop:  # there may be no time to validate first
                    self.records.owe_validation(self.step)
                    self.save()
                asked |= self._validate()
            else:
                self.records.flush()
            if saves or asked.stop or asked.save:
                self.save()
        if self.step % config.training.gc_freq == 0:
            gc.collect()
        return asked.stop

    def _validate(self) -> Request:
        """Validate and record it. If a stop cuts that short, the next launch does it first."""
        seconds = self.saver.seconds if self.saver else 0
        reason = functools.partial(self._stopper.reason, seconds, at_once=True)
        with self.reporter.paused(self.step):
            result = validate(self.engine, self.corpus, self.suite, reason)
            if result and result[0]:
                self._hooks.after_validation(result[0])
        if result:
            self.reporter.log_validation(self.step, *result, self._hooks.collect_metrics())
        else:
            outlook = " The next launch begins with it." if self.saver else ""
            logger.warning("The validation of step %d was cut short.%s", self.step, outlook)
        if result or not self.saver:
            self.records.flush()
        else:
            self.records.owe_validation(self.step)
        return self._agree(wait=True)

    def _agree(self, *, wait: bool) -> Request:
        """Tell the other ranks what this one asks for, and return what all of them will do."""
        stop = self._stopper.reason(self.saver.seconds if self.saver else 0)
        if self.saver and self.saver.failed():
            stop = Reason.SAVE_FAILED
        asked = self._agreement.exchange(Request(stop) | self._hooks.take_request(), wait=wait)
        if asked.save and not self.saver:
            logger.warning("A callback asked to save step %d, but saving is off.", self.step)
        return asked

    def _is_due(self, every: int) -> bool:
        return self.step % every == 0 or self.step == self.config.training.steps

    def _settle(self) -> None:
        """Prepare for steady steps, once the first one has compiled everything."""
        self.world.set_timeout(self.config.comm.train_timeout_seconds)
        # A garbage collection at a random moment on one rank stalls all the others, so the ranks
        # collect together. Freezing what exists by now keeps those collections short.
        gc.collect()
        if not gc.get_freeze_count():
            gc.freeze()
            self._resources.callback(gc.unfreeze)
        if gc.isenabled():
            gc.disable()
            self._resources.callback(gc.enable)

    def _finish(self, stop: Reason) -> None:
        if self.step < self.config.training.steps:
            outlook = "Launch the same command to go on"
            if not self.saver:
                outlook = "Saving is off, so nothing was saved"
            message = f"Stopped after step {self.step}, because {stop}. {outlook}."
            if stop == Reason.LAUNCHER_GONE:  # fail, so that the other hosts restart the job
                raise RunError(message)
            return logger.info("%s", message)
        if self.saver:
            self.saver.export(self.engine.weights(), self.step, self.tokens_seen)
        if self.step < self._first:
            logger.info(
                "The run has already reached step %d, so nothing was trained. Raise "
                "training.steps or training.tokens to extend it, or start a new run in another "
                "job.dump_folder.",
                self.step,
            )
        else:
            logger.info("Training is complete. Metrics are in %s.", self.config.job.dump_folder)


def train(
    config: Config, callbacks: Iterable[Callback] = (), launched: float | None = None
) -> list[Row]:
    """Run a job, remove the process groups that it made, and return the rows of metrics.jsonl."""
    borrowed = dist.is_initialized()
    try:
        with (
            groups_restored() if borrowed else contextlib.nullcontext(),
            explained(config),
            contextlib.closing(Trainer(config, callbacks, launched)) as trainer,
        ):
            trainer.run()
    except BaseException as error:
        # After a failure the other ranks may be inside a collective, and leaving would wait.
        if not borrowed and (launched_size() == 1 or isinstance(error, ConfigError)):
            disconnect()
        raise
    if not borrowed:
        disconnect()
    if trainer.world.mesh is not None:
        forget_meshes()
    return trainer.records.rows()
