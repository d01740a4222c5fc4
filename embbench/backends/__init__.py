"""The backend protocol, the registry, the float64 reference and one file per kernel."""
