name: napari-delad
display_name: DELAD
categories: [Image Processing, Measurement, Simulation, IO]
contributions:
  commands:
    - id: napari-delad.deconvolve
      title: Deconvolve
      python_name: napari_delad.gui.docks.deconvolve:DeconvolveDock
    - id: napari-delad.psf
      title: PSF
      python_name: napari_delad.gui.docks.psf:PsfDock
    - id: napari-delad.background
      title: Background
      python_name: napari_delad.gui.docks.background:BackgroundDock
    - id: napari-delad.judge
      title: Judge
      python_name: napari_delad.gui.docks.judge:JudgeDock
    - id: napari-delad.objects
      title: Objects
      python_name: napari_delad.gui.docks.objects:ObjectsDock
    - id: napari-delad.batch
      title: Batch
      python_name: napari_delad.gui.docks.batch:BatchDock
    - id: napari-delad.plankton
      title: Open the simulated plankton
      python_name: napari_delad.gui.samples:plankton
    - id: napari-delad.fluorescence
      title: Open the simulated microtubules
      python_name: napari_delad.gui.samples:fluorescence
    - id: napari-delad.volume
      title: Open the simulated volume
      python_name: napari_delad.gui.samples:volume
    - id: napari-delad.channels
      title: Open the simulated two-channel stack
      python_name: napari_delad.gui.samples:channels
    - id: napari-delad.read
      title: Open a microscope file
      python_name: napari_delad.gui.files:get_reader
    - id: napari-delad.write
      title: Save with its axes and recipe
      python_name: napari_delad.gui.files:write_layer
    - id: napari-delad.write_channels
      title: Save the channels as one image
      python_name: napari_delad.gui.files:write_channels
  readers:
    - command: napari-delad.read
      accepts_directories: true
      filename_patterns:
        ["*.ome.tif", "*.ome.tiff", "*.ome.btf", "*.ome.tf8", "*.ome.tf2", "*.zarr", "*.nd2", "*.czi",
         "*.lif", "*.lsm", "*.dv"]
  writers:
    - command: napari-delad.write
      display_name: OME-TIFF
      layer_types: [image]
      filename_extensions: [.ome.tif, .ome.tiff]
    - command: napari-delad.write
      display_name: OME-Zarr
      layer_types: [image]
      filename_extensions: [.ome.zarr, .zarr]
    - command: napari-delad.write_channels
      display_name: OME-TIFF with channels
      layer_types: ["image{2,8}"]
      filename_extensions: [.ome.tif, .ome.tiff]
    - command: napari-delad.write_channels
      display_name: OME-Zarr with channels
      layer_types: ["image{2,8}"]
      filename_extensions: [.ome.zarr, .zarr]
  widgets:
    - command: napari-delad.deconvolve
      display_name: Deconvolve
    - command: napari-delad.psf
      display_name: PSF
    - command: napari-delad.background
      display_name: Background
    - command: napari-delad.judge
      display_name: Judge
    - command: napari-delad.objects
      display_name: Objects
    - command: napari-delad.batch
      display_name: Batch
  sample_data:
    - command: napari-delad.plankton
      key: plankton
      display_name: EDOF plankton (simulated)
    - command: napari-delad.fluorescence
      key: fluorescence
      display_name: Widefield microtubules (simulated)
    - command: napari-delad.volume
      key: volume
      display_name: Widefield volume (simulated)
    - command: napari-delad.channels
      key: channels
      display_name: Two-channel stack (simulated)
  menus:
    napari/layers/filter:
      - command: napari-delad.deconvolve
      - command: napari-delad.batch
