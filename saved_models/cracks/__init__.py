"""The default crack detector, which is installed with the package."""
