"""A run's settings, and the tasks that both the command line and an assessment build on."""
