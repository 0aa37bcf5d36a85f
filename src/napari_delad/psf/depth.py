"""The PSFs of a stack in a sample whose refractive index differs from the immersion's."""

import numpy as np

from napari_delad.image import Array
from napari_delad.psf.build import build_psf, psf_on_grid
from napari_delad.psf.pupil import Pupil
from napari_delad.settings.psf import MODEL_SETTINGS, PsfSettings

ALL = slice(None)
TOLERANCE = 0.06  # the relative error of a PSF that is blended from its neighbours
MOST_PSFS = 9
CORE_SHAPE = (15, 15, 15)  # samples at Nyquist's steps, in which PSFs are compared
PROBE_UM = 10  # the least depth at which the focal shift is measured


def plane_depths(settings: PsfSettings, planes: int) -> Array:
    """Return the depth in µm at which each plane of a stack is focused.

    Refraction makes the focus move less far than the stage in a medium of lower index.
    """
    mismatch = settings.n_sample not in (None, settings.n_immersion)
    varies = settings.depth_variant and "depth_variant" in MODEL_SETTINGS[settings.psf_model]
    if not (mismatch and varies and settings.z_step_um):
        return np.full(planes, settings.depth_um)
    probe, plain = max(settings.depth_um, PROBE_UM), settings.with_zernike([0] * 5)
    near, far = (Pupil(_at(plain, depth), settings.wavelength_nm).focus for depth in (0, probe))
    depths = np.arange(planes) * settings.z_step_um * probe / (far - near)
    depths += max(settings.depth_um - depths[-1] / 2, 0)
    return depths if settings.z_direction == "deeper" else depths[::-1]


def at_planes(settings: PsfSettings, planes: int | None, span: slice = ALL) -> PsfSettings:
    """Return the settings for the middle of a stack, or of a `span` of its planes."""
    if planes is None:
        return settings
    return _at(settings, float(np.median(plane_depths(settings, planes)[span])))


def psfs_by_plane(settings: PsfSettings, planes: int) -> dict[int, Array]:
    """Return the PSF of each of the `depth_nodes`."""
    return {at: build_psf(own, planes) for at, own in depth_nodes(settings, planes).items()}


def depth_nodes(settings: PsfSettings, planes: int) -> dict[int, PsfSettings]:
    """Return as few planes as need a PSF of their own, with the settings for each.

    Between them, blended PSFs are right within `TOLERANCE`. There are none if one PSF is.
    """
    depths = plane_depths(settings, planes)
    if not np.ptp(depths):
        return {}
    plain, (axial, lateral) = settings.with_zernike([0] * 5), settings.nyquist_um
    spacing, cores = np.array([axial, lateral, lateral]), dict[int, Array]()

    def core(plane: int) -> Array:
        if plane not in cores:
            cores[plane] = psf_on_grid(_at(plain, depths[plane]), CORE_SHAPE, spacing)
        return cores[plane]

    def error(plane: int, guess: Array) -> float:
        return float(np.linalg.norm(guess - core(plane)) / np.linalg.norm(core(plane)))

    def blend_error(first: int, last: int) -> float:
        middle = (first + last) // 2
        share = (middle - first) / (last - first)
        return error(middle, (1 - share) * core(first) + share * core(last))

    nodes = [0, planes - 1]
    if max(error(end, core(planes // 2)) for end in nodes) < TOLERANCE:
        return {}
    while len(nodes) < MOST_PSFS:
        errors = list(map(blend_error, nodes, nodes[1:]))
        if max(errors) < TOLERANCE:
            break
        worst = int(np.argmax(errors))
        nodes.insert(worst + 1, (nodes[worst] + nodes[worst + 1]) // 2)
    return {plane: _at(settings, depths[plane]) for plane in nodes}


def _at(settings: PsfSettings, depth_um: float) -> PsfSettings:
    return settings.model_copy(update={"depth_um": float(depth_um)})
