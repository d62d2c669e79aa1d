"""What every host does: gather evidence, check and guard calls, and notice leaks. Nothing here knows IPython."""
