"""The spool keeps a writer's frames on disk until the server has stored them."""
