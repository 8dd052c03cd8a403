"""The name under which the Optax integration checks its list of series."""

from monitor_client.integrations._monitor import checked_names as strings

__all__ = ["strings"]
