"""Click logs: reading their formats, caching them, and making synthetic ones."""
