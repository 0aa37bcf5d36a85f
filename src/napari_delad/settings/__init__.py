"""Every setting, declared once. Forms, flags, recipe files and the reference are made from these."""
