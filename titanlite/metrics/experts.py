"""Sums up how evenly each layer spread a step's tokens over its experts."""

from titanlite.metrics.sinks import Row

BUSIEST, IDLE = "expert_load", "idle_experts"
BY_LAYER = (f"{BUSIEST}/", f"{IDLE}/")  # these are too many for the console


def load_metrics(loads: list[list[int]]) -> Row:
    """Return each layer's busiest expert over its mean, and its number of idle experts.

    `loads[layer][expert]` counts tokens, and is all zeros in a dense layer. For the model as a
    whole, the first is the largest of any layer, and the second the sum.
    """
    sparse = {layer: counts for layer, counts in enumerate(loads) if any(counts)}
    busiest = {f"{BUSIEST}/{layer}": max(x) * len(x) / sum(x) for layer, x in sparse.items()}
    idle = {f"{IDLE}/{layer}": x.count(0) for layer, x in sparse.items()}
    whole = {BUSIEST: max(busiest.values()), IDLE: sum(idle.values())} if sparse else {}
    return whole | busiest | idle
