"""Applying a fix: in the running kernel, or by restarting it."""

# Set only between convmagic's restart and the new kernel's loading of the extension.
HANDOVER_VARIABLE = "CONVMAGIC_HANDOVER"
VSCODE_VARIABLE = "CONVMAGIC_VSCODE"
