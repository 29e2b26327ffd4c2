"""What is found out before training: refusals, warnings, the plan and its estimate of memory."""
