"""`embbench.capture`: the part that runs inside a user's training job."""
