"""Every note that embbench attaches to a figure, and the one place where each is worded."""
