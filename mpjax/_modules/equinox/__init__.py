"""The adapter for Equinox, imported only once Equinox is."""
