"""Launches inside a SageMaker training container, in place of the training toolkit."""

from launchlib.sagemaker.training import Training

__all__ = ["Training"]
