"""The napari plugin: docks, and what they are made of. The mathematics is in the other packages.

A dock (`docks/`) arranges panels, `forms` and `widgets`, which edit the viewer's one
`state.ViewerState`. `workers` calls the pipeline off the GUI thread, and `results` and `layers`
show what comes back. `files` and `samples` are the plugin's reader, writer and sample data.
"""
