"""Device-specific bodies of the ops: `cpu` in Numba, `cuda` in Triton. Each mirrors a module of `fastrpn.ops`."""
