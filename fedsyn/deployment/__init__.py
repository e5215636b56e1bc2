"""The operator's commands for a deployment on real sites."""
