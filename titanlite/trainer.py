"""The training loop. run/ has what surrounds it."""

import contextlib
import gc

import torch

from titanlite.config import Config
from titanlite.errors import RunError
from titanlite.log import logger
from titanlite.metrics.profiling import profiling
from titanlite.optim import StepResult, learning_rate
from titanlite.parallel.world import disconnect
from titanlite.run.failures import explained
from titanlite.run.observe import observing, validate
from titanlite.run.setup import set_up
from titanlite.run.stopping import Reason, Stopper


class Trainer:
    def __init__(self, config: Config) -> None:
        with contextlib.ExitStack() as resources:
            start, self.engine, self.corpus, self.loader, self.reporter, self.saver = set_up(
                config, resources
            )
            self._resources = resources.pop_all()
        self.config, self.world = start.config, self.engine.world
        self.step, self.tokens_seen, self._first = start.step, start.tokens_seen, start.step + 1

    def run(self) -> None:
        config, stop = self.config, Reason.NONE
        stopper = Stopper(config.training.time_limit_minutes)
        with (
            stopper.catching_signals(),
            profiling(config, self.world.device, self.world.rank, self.step) as profiled,
        ):
            while self.step < config.training.steps and not stop:
                with observing(self.engine, self.reporter, self.step + 1):
                    result = self.train_step()
                if self.step == self._first:
                    self._settle()
                stop = self._agree_to_stop(stopper)
                if stop or self.reporter.is_due(self.step):
                    self.engine.optimizer.guard.check()
                    self.reporter.log_step(
                        self.step, result, learning_rate(config, self.step), self.tokens_seen
                    )
                if stop:  # there may be no time for anything else
                    self.save()
                if self._is_due(
                    config.validation.freq if config.validation.enable else config.training.steps
                ):
                    validate(self.engine, self.corpus, self.reporter, self.step)
                trial = self.step == 1 and config.checkpoint.enable_first_step_checkpoint
                if trial or self._is_due(config.checkpoint.interval):
                    self.save()
                if self.step % config.training.gc_freq == 0:
                    gc.collect()
                profiled(self.step)
            if self.saver:
                self.save()
                self.saver.wait()
        self._finish(stop)

    def train_step(self) -> StepResult:
        """It queues the device's work, and does not wait for it."""
        self.step += 1
        with self.reporter.loading_data():
            rows = next(self.loader)
        share = self.engine.runner.train(rows)
        result = self.engine.optimizer.step(self.step, learning_rate(self.config, self.step), share)
        self.engine.weights_changed()
        self.tokens_seen += self.world.layout.global_batch * self.config.training.seq_len
        return result

    def save(self) -> None:
        """At most once a step, and never after a bad one. A collective."""
        if self.saver and self.saver.newest != self.step:
            self.engine.optimizer.guard.check()
            with self.reporter.paused():
                self.saver.save(
                    self.engine.weights(),
                    self.engine.optimizer.state(),
                    self.step,
                    self.tokens_seen,
                )

    def close(self) -> None:
        gc.unfreeze()  # or libraries report their frozen objects as leaks at exit
        gc.enable()
        self._resources.close()

    def _settle(self) -> None:
        """After the first step, which compiles."""
        self.world.set_timeout(self.config.comm.train_timeout_seconds)
        # A collection at a random moment on one rank stalls all the others. Freezing makes ours short.
        gc.collect()
        gc.freeze()
        gc.disable()

    def _agree_to_stop(self, stopper: Stopper) -> Reason:
        reason = stopper.reason(self.saver.seconds if self.saver else 0)
        if self.saver and self.saver.failed():
            reason = Reason.SAVE_FAILED
        return Reason(
            int(self.world.max(torch.tensor(int(reason))))
        )  # a host tensor: the device runs on

    def _is_due(self, every: int) -> bool:
        return self.step % every == 0 or self.step == self.config.training.steps

    def _finish(self, stop: Reason) -> None:
        if self.step < self.config.training.steps:
            outlook = (
                "Launch the same command to go on"
                if self.saver
                else "Saving is off, so nothing was saved"
            )
            message = f"Stopped after step {self.step}, because {stop}. {outlook}."
            if (
                stop == Reason.LAUNCHER_GONE
            ):  # a failure, so that the other hosts' launchers restart the job
                raise RunError(message)
            return logger.info("%s", message)
        if self.saver:
            self.saver.export(self.engine.weights(), self.step, self.tokens_seen)
        if self.step < self._first:
            logger.info(
                "The run has already reached step %d. Raise training.steps to extend it.", self.step
            )
        logger.info("Training is complete. Metrics are in %s.", self.config.job.dump_folder)


def train(config: Config) -> None:
    with explained(config), contextlib.closing(Trainer(config)) as trainer:
        trainer.run()
    disconnect()
