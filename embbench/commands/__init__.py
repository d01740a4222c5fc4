"""What each command does: load, measure, save. Nothing here prints."""
