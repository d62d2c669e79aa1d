"""The notebook as a host: the hooks, the magic, the live card, and the fixes that a kernel can carry out."""

# Set only between convmagic's restart and the new kernel's loading of the extension.
HANDOVER_VARIABLE = "CONVMAGIC_HANDOVER"
VSCODE_VARIABLE = "CONVMAGIC_VSCODE"

# Of the shell, so that they outlive a reload.
SESSION_ATTRIBUTE = "_convmagic_session"
CELLS_ATTRIBUTE = "_convmagic_cells"
