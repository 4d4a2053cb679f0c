"""Thompson sampling around a model that someone has already trained."""
