"""What is on disk: run folders, and all that they hold."""
