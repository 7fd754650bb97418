"""The [data] and [validation] sections."""

from titanlite.config.section import Section


class Data(Section):
    """How the training data is read and ordered."""

    shuffle: bool = True
    """Visit the samples in a new random order every epoch."""


class Validation(Section):
    """Loss and perplexity on held-out data."""

    enable: bool = False
    """Validate during training."""
