"""The engine and its parts. `engine.py` reads as the algorithm; `fastrpn.ops.grid` defines the shape letters."""
