"""Every setting, declared once. Forms, flags, recipe files and the reference come from these."""
