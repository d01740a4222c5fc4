"""Plans cases, starts and watches workers, and collects their results."""
