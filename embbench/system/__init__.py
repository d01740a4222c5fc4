"""Facts of the host, git and the installation; worktrees."""
