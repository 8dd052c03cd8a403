from monitor_server.cli import main

raise SystemExit(main())
