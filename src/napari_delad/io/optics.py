"""The words by which files name imaging modes, immersions and earlier processing."""

import re

from napari_delad.settings.psf import Mode

# The first pattern that matches decides. The words are OME's, which Zeiss shares, and Nikon's.
MODE_PATTERNS: dict[Mode, str] = {
    "transmitted": r"brightfield|transmit|\bphase|\bdic\b|dicontrast|hoffman|polarized|darkfield",
    "two-photon": r"multiphoton|secondharmonic|nonlinear",
    "light-sheet": r"\bspim\b|lightsheet",
    "sted": r"\bsted\b",
    "other": r"structured|\bi?sim\b|\b(sora|livesr|rcm|vcs|palm|storm)\b|singlemolecule|nearfield",
    "spinning-disk": r"spinningdisk",
    "confocal": r"confocal",
    "widefield": r"widefield|totalinternal|\btirf\b",
}
MODE_ATTRIBUTES = ("AcquisitionMode", "ContrastMethod", "IlluminationType")
OME_MODES: dict[Mode | None, str] = {
    "widefield": "WideField",
    "confocal": "LaserScanningConfocalMicroscopy",
    "spinning-disk": "SpinningDiskConfocal",
    "two-photon": "MultiPhotonMicroscopy",
    "light-sheet": "SPIM",
    "sted": "STED",
    "transmitted": "BrightField",
}
IMMERSIONS = {"air": 1.0, "dry": 1.0, "water": 1.333, "sil": 1.405, "glyc": 1.47, "oil": 1.515}
DECONVOLVED = re.compile(
    r"deconvol(ved|ution)|decon3d|huygens|autoquant|deconwolf|microvolution", re.IGNORECASE
)
# A plan, a switch that is off, a setting of the acquisition, or the name of a folder.
NOT_DONE = re.compile(
    r"\b(not|no|non|un|for|before|without|pre|be)[ _-]?decon|[=:]\s*(false|0|off|no|none)\s*$"
    r"|^\s*(Experiment|HardwareSetting)\||[\\/][\w -]*decon[\w -]*[\\/]",
    re.IGNORECASE,
)
LONGEST_QUOTE = 80


def mode_of(*words: str | None) -> Mode | None:
    """Return the mode that a channel's acquisition mode, contrast and illumination name."""
    text = " ".join(filter(None, words)).lower()
    return next((mode for mode, pattern in MODE_PATTERNS.items() if re.search(pattern, text)), None)


def immersion_index(*names: str | None) -> float | None:
    """Return the refractive index of the first medium that is known by its name."""
    known = (n for name in names for start, n in IMMERSIONS.items() if _starts(name, start))
    return next(known, None)


def _starts(name: str | None, start: str) -> bool:
    return (name or "").strip().lower().startswith(start)


def disk_pinhole_airy(
    diameter_um: float | None, magnification: float | None, na: float | None, nm: float | None
) -> float | None:
    """Convert a spinning disk's pinhole, which lies in the microscope's image plane.

    A point scanner's pinhole lies behind further optics, whose magnification files do not state.
    """
    if not (diameter_um and magnification and na and nm):
        return None
    return round(diameter_um / magnification / (1.22 * nm / 1000 / na), 3)


def deconvolution_in(*texts: str | None) -> str | None:
    """Return the first line of a file's free text that tells of a deconvolution."""
    for line in (line for text in texts for line in (text or "").splitlines()):
        if DECONVOLVED.search(line) and not NOT_DONE.search(line):
            words = "".join(letter if letter.isprintable() else " " for letter in line).split()
            return " ".join(words)[:LONGEST_QUOTE]
    return None
