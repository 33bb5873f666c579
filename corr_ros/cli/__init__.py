"""The corr-ros command: one module per subcommand."""
