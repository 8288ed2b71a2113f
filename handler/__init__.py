"""Drains Kubernetes nodes before AWS takes their machines away."""

__version__ = "0.1.0"
