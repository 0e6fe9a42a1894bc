"""The server side of the coded link: LDPC blocks with a CRC, and retransmission of the blocks that fail it."""

from hil.link import State
from hil.metrics import Metric
from hil.schemes.digital import sic
from hil.schemes.digital.codings import Delivery
from hil.schemes.digital.curve_transfer import CurveTransfer
from hil.schemes.digital.decoded_transfer import DecodedTransfer
from hil.schemes.digital.encoder import Quantization
from hil.schemes.digital.settings import DigitalSettings
from hil.schemes.digital.slot_receiver import SlotReceiver
from hil.schemes.resending import send_with_retries
from hil.schemes.uplink.interface import Uplink
from hil.serialization import from_stored, to_stored

CODING = Metric("coding")


class CodedLink:
    """Delivers updates with LDPC coding, and keeps the estimate of the residual distortion between rounds."""

    def __init__(self, settings: DigitalSettings) -> None:
        self._settings = settings
        self._distortion = sic.DistortionEstimator()

    def deliver(self, uplink: Uplink, receiver: SlotReceiver, quantization: Quantization) -> Delivery:
        """Receive the update of every sender, with up to `max_resends` further attempts."""
        coding = self._settings.resolve_coding(uplink.info)
        transfer_class = CurveTransfer if coding == "curves" else DecodedTransfer
        transfer = transfer_class(uplink, receiver, quantization, self._distortion)
        attempts = transfer.generate_attempts(self._settings.margin_db)
        outcome = send_with_retries(attempts, self._settings.max_resends + 1)
        cost, metrics = outcome.cost + receiver.pop_cost(), {CODING: coding} | transfer.get_metrics()
        return Delivery(outcome.result, cost, metrics, outcome.fault, transfer.side_information_bytes)

    def get_state(self) -> State:
        return to_stored(self._distortion)

    def restore(self, state: State) -> None:
        self._distortion = from_stored(sic.DistortionEstimator, state)
