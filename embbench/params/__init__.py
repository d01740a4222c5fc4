"""The params reporter."""
