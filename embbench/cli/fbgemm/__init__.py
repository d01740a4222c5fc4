"""`vbe`, `device` and `nbit-cpu`: `run`, under the flags of FBGEMM's benchmark scripts."""
