"""Each case across many commits."""
