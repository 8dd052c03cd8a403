"""``python -m monitor_server`` runs the ``jax-monitor`` command."""

from monitor_server.cli import main

raise SystemExit(main())
