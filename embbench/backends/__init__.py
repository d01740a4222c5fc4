"""The interface of a backend, the registry of their names, and a folder for each library."""
