"""The HTTP server: one module for each wire protocol, each a thin translation onto `api`."""
