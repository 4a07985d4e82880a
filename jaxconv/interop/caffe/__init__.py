"""Caffe's networks, weights, mean images and solvers."""

from jaxconv.interop.caffe.solver import solver_settings
from jaxconv.interop.caffe.weights import load

__all__ = ["load", "solver_settings"]
