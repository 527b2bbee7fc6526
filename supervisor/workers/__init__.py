"""Worker processes, as children of the supervisor and as the adapter that sessions/ runs on."""
