"""The links between the five formulations, each as a measurement, a control and a figure."""

from experiments.correspondence import ddim, ddpm, pndm, sde  # noqa: F401  (they register)
from experiments.correspondence.claims import CLAIMS, Lab

__all__ = ["CLAIMS", "Lab"]
