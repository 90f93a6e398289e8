"""Puts the engine inside torchvision's detectors."""
