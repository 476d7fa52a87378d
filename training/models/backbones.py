"""The backbone for each model's name."""

from training.models.autodeepfm import AutoDeepFM
from training.models.autofm import AutoFM
from training.models.autoint import AutoInt
from training.models.base import Backbone
from training.models.dcap import DCAP
from training.models.dcn import DCN
from training.models.dcnv2 import DCNv2
from training.models.deepfm import DeepFM
from training.models.edcn import EDCN
from training.models.fm import FactorizationMachine
from training.models.fnn import FNN
from training.models.ipnn import IPNN
from training.models.lr import LogisticRegression
from training.models.snn import SNN
from training.models.xdeepfm import XDeepFM

BACKBONES: dict[str, type[Backbone]] = {
    "edcn": EDCN,
    "dcap": DCAP,
    "autofm": AutoFM,
    "autodeepfm": AutoDeepFM,
    "fnn": FNN,
    "snn": SNN,
    "lr": LogisticRegression,
    "fm": FactorizationMachine,
    "deepfm": DeepFM,
    "dcn": DCN,
    "dcnv2": DCNv2,
    "xdeepfm": XDeepFM,
    "autoint": AutoInt,
    "ipnn": IPNN,
}
