"""Records what passes through a PyTorch decoder, on each rank, for `tpgate audit` and `diff`.

with tpgate_tap.Tap(model, "runs/today"):
    model.generate(ids)

vLLM needs no code: set TPGATE_TAP to a folder, and the plugin in this package records into it.
"""

from .tap import Tap

__all__ = ["Tap"]
