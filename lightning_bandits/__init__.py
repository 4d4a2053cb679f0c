"""Neural contextual bandits, built around PlugTS."""
