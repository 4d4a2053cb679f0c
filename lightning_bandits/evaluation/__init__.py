"""Off-policy evaluation: what a policy would have earned on a log that another policy made."""
