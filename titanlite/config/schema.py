"""The whole config, as one object with a field for each section of the TOML file.

Every key is declared once, in a section class of this package. Validation, --help, the reference
page and the JSON Schema are all generated from those declarations.
"""

from typing import Any

from titanlite.config.checkpoint import Checkpoint
from titanlite.config.data import Data, Validation
from titanlite.config.execution import ActivationCheckpoint, Compile, Float8, Parallelism
from titanlite.config.job import Comm, Job, Metrics, Profiling
from titanlite.config.model import Model
from titanlite.config.section import Section
from titanlite.config.training import Debug, LrScheduler, Optimizer, Training, displaced_by


class Config(Section):
    job: Job = Job()
    model: Model = Model()
    training: Training = Training()
    data: Data = Data()
    optimizer: Optimizer = Optimizer()
    lr_scheduler: LrScheduler = LrScheduler()
    parallelism: Parallelism = Parallelism()
    activation_checkpoint: ActivationCheckpoint = ActivationCheckpoint()
    compile: Compile = Compile()
    float8: Float8 = Float8()
    checkpoint: Checkpoint = Checkpoint()
    validation: Validation = Validation()
    metrics: Metrics = Metrics()
    profiling: Profiling = Profiling()
    comm: Comm = Comm()
    debug: Debug = Debug()

    def flat(self, **options: Any) -> dict[str, Any]:
        """By `section.key`. The options are model_dump's."""
        return {
            f"{name}.{k}": v
            for name, keys in self.model_dump(**options).items()
            for k, v in keys.items()
        }

    def replace(self, changes: dict[str, object]) -> "Config":
        """A copy with some `section.key` values changed, as flags would change them."""
        table = self.model_dump(exclude_unset=True)
        for dotted in displaced_by(changes):
            section, key = dotted.split(".")
            table.get(section, {}).pop(key, None)
        for dotted, value in changes.items():
            section, key = dotted.split(".")
            table.setdefault(section, {})[key] = value
        return Config.model_validate(table)


SECTIONS: dict[str, type[Section]] = {
    name: type(field.default) for name, field in Config.model_fields.items()
}
FIELDS = {
    f"{name}.{key}": field
    for name, section in SECTIONS.items()
    for key, field in section.model_fields.items()
}
