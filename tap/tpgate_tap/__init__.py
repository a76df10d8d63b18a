"""Records what passes through a PyTorch decoder, on each rank, for `tpgate diff`.

with tpgate_tap.Tap(model, "runs/today"):
    model.generate(ids)
"""

from .tap import Tap

__all__ = ["Tap"]
