"""The optimizers that --opt takes, and the options of each. Imports no torch."""

from __future__ import annotations

from fnmatch import fnmatchcase

from ..errors import UserError, did_you_mean

OPTIONS = ("betas", "opt_eps", "momentum", "nesterov")
#: These treat each parameter on its own, so their state can be split over ranks.
SEPARABLE = ("adamw", "adam", "sgd", "rmsprop", "lamb", "lars", "lion", "adadelta")

# Each name trains and resumes bit-identically, and each listed option changes its updates.
_BY_OPTIONS = {
    "betas opt_eps": """
        adamw adam lamb adabelief adafactor adamax adamc adamp adamwlegacy adan adanw adopt adoptc
        adoptw cadafactor cadamc cadamp cadamw cadan cadanw cadopt cadoptc cadoptw clamb clambw
        claprop cmars cnadamc cnadamw lambc lambcd lambcw lambw laprop lapropc mars nadam nadamc
        nadamlegacy nadamw novograd novogradc novogradw radabelief radam radamlegacy radamw""",
    "betas opt_eps momentum": "nadamuon nmuon",
    "betas opt_eps momentum nesterov": "adamuon muon",
    "betas": "lion lionc clion clionc",
    "opt_eps": "adadelta adagrad",
    "opt_eps momentum": """
        rmsprop adafactorbv adafactorbvc cadafactorbv cadafactorbvc crmsproptf madgrad madgradw
        nlarc nlars rmsproptf rmsproptfc rmsproptfw""",
    "opt_eps momentum nesterov": "lars larc",
    "momentum": "csgdc csgdp csgdw nesterov nesterovw sgdc sgdp sgdw",
    "momentum nesterov": "sgd momentum",
}
OPTIMIZERS = {
    name: tuple(options.split()) for options, names in _BY_OPTIONS.items() for name in names.split()
}
_UNUSABLE = {
    "adahessian": "it needs second derivatives",
    "kron*": "it keeps random state that a checkpoint cannot restore",
    "fused*": "it needs NVIDIA's apex; adamw is fused already",
    "bnb*": "its quantised state cannot be saved in a checkpoint",
}


def options_of(name: str) -> tuple[str, ...]:
    """The settings that this optimizer reads, beside the rate and the weight decay."""
    for pattern, reason in _UNUSABLE.items():
        if fnmatchcase(name, pattern):
            raise UserError(f"--opt {name} is refused: {reason}.")
    if name not in OPTIMIZERS:
        raise UserError(
            f"unknown --opt {name}.{did_you_mean(name.lower(), OPTIMIZERS)} It takes "
            f"{', '.join(SEPARABLE)}, and the others of timm's that docs/settings.md lists."
        )
    return OPTIMIZERS[name]


def beta_count(name: str) -> int:
    return 3 if "adan" in name else 2
