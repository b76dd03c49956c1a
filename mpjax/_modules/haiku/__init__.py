"""The adapter for Haiku, imported only once Haiku is."""
