"""Caffe's networks, weights, mean images and solvers."""

from jaxconv.interop.caffe.solver import solver_network, solver_settings
from jaxconv.interop.caffe.weights import load

__all__ = ["load", "solver_network", "solver_settings"]
