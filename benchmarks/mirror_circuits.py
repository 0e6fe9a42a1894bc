"""The circuits of docs/mirror.md in Debian's ngspice: python -m benchmarks.mirror_circuits

Component values are the data sheets' typical values, except those marked as assumed.
"""

import subprocess
import tempfile
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from hil.arrays import Floats


@dataclass(frozen=True)
class Element:
    """One mirror's switch and bias."""

    carrier_hz: float
    diode_f: float
    diode_parallel_ohms: float
    choke_h: float
    choke_resonance_hz: float
    choke_q: float
    pads_f: float = 0.05e-12
    """Assumed."""
    supply_v: float = 5.0


# BAR67-02V without bias, at 1 GHz and at 1.8 GHz. 0402CS-43N, whose Q is assumed, and 0402CS-6N2.
ELEMENTS = {
    "915 MHz": Element(915e6, 0.25e-12, 4000, 43e-9, 2.03e9, 40),
    "2.44 GHz": Element(2.44e9, 0.23e-12, 2500, 6.2e-9, 4.8e9, 76),
}


def run_ngspice(circuit: str, analysis: str, vectors: str) -> Floats:
    """Run ngspice, and return one row for each point of `analysis`: the time or frequency, then `vectors`."""
    with tempfile.TemporaryDirectory() as temp_directory:
        control = f".control\nset wr_singlescale\n{analysis}\nwrdata out.txt {vectors}\nquit\n.endc\n.end\n"
        Path(temp_directory, "in.cir").write_text(f"airsum\n{circuit}\n{control}")
        subprocess.run(["ngspice", "-n", "-b", "in.cir"], cwd=temp_directory, check=True, capture_output=True)
        return np.loadtxt(Path(temp_directory, "out.txt"), ndmin=2)


def build_netlist(element: Element, output: str) -> str:
    """Return the netlist, with the dipole's arms at nodes a and b. `output` is the shift register pin's source."""
    choke_f = 1 / ((2 * np.pi * element.choke_resonance_hz) ** 2 * element.choke_h)
    choke_ohms = 2 * np.pi * element.carrier_hz * element.choke_h / element.choke_q
    return f"""
* The stored charge (TT) shorts the junction at RF, which leaves RS. IS and N give 0.95 V at 50 mA.
.model pin D(IS=8e-12 N=1.5 RS=1.5 TT=700n CJO={element.diode_f} M=0)
.subckt choke x y
L x m {element.choke_h}
R m y {choke_ohms}
C x y {choke_f}
.ends
Vout out 0 {output}
* Assumed: the 74HC595's output resistance, and 2 m of twisted pair.
Rout out lead 30
Clead lead 0 100p
R1 lead p 390
R2 n 0 390
C1 p esl 47p
Lesl esl n 0.5n
XL1 p a choke
XL2 b n choke
Lpackage a anode 0.6n
D1 anode b pin
Rparallel anode b {element.diode_parallel_ohms}
Cpads a b {element.pads_f}
Iprobe b a DC 0 AC 1
"""


def simulate_gap_ohms(element: Element, *, on: bool) -> complex:
    """Return the impedance between the dipole's arms at the carrier, with the diode `on` or off."""
    circuit = build_netlist(element, f"DC {element.supply_v * on}")
    frequency_hz = element.carrier_hz
    [[_, real, imaginary]] = run_ngspice(circuit, f"ac lin 1 {frequency_hz} {frequency_hz}", "v(a,b)")
    return complex(real, imaginary)


def simulate_switching(element: Element) -> tuple[float, float]:
    """Return the on-state current in amperes, and the seconds from turn-off until the stored charge is removed."""
    circuit = build_netlist(element, f"PWL(0 {element.supply_v} 1u {element.supply_v} 1.01u 0)")
    time_s, current_a, junction_v = run_ngspice(circuit, "tran 5n 20u", "i(Lpackage) v(anode,b)").T
    return float(current_a[0]), float(time_s[junction_v > 0.1][-1] - 1e-6)


def simulate_clock_swing_v(load_ohms: float) -> float:
    """Return the peak-to-peak voltage of one clock buffer output after 10 ns of cable, with assumed 0.5 ns edges."""
    circuit = f"""
Vq q 0 PULSE(0 3.3 0 0.5n 0.5n 12n 25n)
Rq q pin 7
C2 pin blocked 10n IC=1.65
R3 blocked middle 75
C3 middle 0 22p
R4 middle tap 75
R5 tap 0 75
Tcable tap 0 radio 0 Z0=50 TD=10n
Rload radio 0 {load_ohms}
"""
    return float(np.ptp(run_ngspice(circuit, "tran 0.1n 300n 200n uic", "v(radio)")[:, 1]))


if __name__ == "__main__":
    for (name, element), on in product(ELEMENTS.items(), (True, False)):
        print(f"{name}, {'on' if on else 'off'}: {simulate_gap_ohms(element, on=on):.1f} ohms")
    for name, element in ELEMENTS.items():
        current_a, off_s = simulate_switching(element)
        print(f"{name}: {current_a * 1e3:.1f} mA while on; off after {off_s * 1e6:.1f} us")
    for load_ohms in (50, 1e6):
        print(f"clock into {load_ohms:g} ohms: {simulate_clock_swing_v(load_ohms):.2f} V peak to peak")
