"""What `capture` runs inside a training job."""
