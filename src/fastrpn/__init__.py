"""The Region Proposal Network of Faster R-CNN: the same answers, several times faster."""

__version__ = "0.1.0"
