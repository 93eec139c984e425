"""Optimizers from recent papers, written with gradtx's public names only. Each is an example."""

from gradtx.contrib.dadapt import dadapt_adamw
from gradtx.contrib.low_rank import galore
from gradtx.contrib.second_order import hutchinson, sophia
from gradtx.contrib.sharpness import sam

__all__ = ["galore", "sophia", "hutchinson", "sam", "dadapt_adamw"]
