"""The standard anchors of a feature pyramid. No torch here, so that any layer can have them cheaply."""

FPN_STRIDES = (4, 8, 16, 32, 64)
FPN_SIZES = tuple((8 * stride,) for stride in FPN_STRIDES)
RATIOS = (0.5, 1.0, 2.0)
