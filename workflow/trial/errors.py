"""Why a trial ends without judging any candidate."""


class TrialError(Exception):
    """The model cannot be judged. The message says why, and what to supply."""


class DeviceError(TrialError):
    """The target's device is not there, or has no room. The model is not at fault."""


class SampleError(Exception):
    """A file of samples is damaged, or is not what its name says."""
